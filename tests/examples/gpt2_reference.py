"""What one PyTorch process gives. It shares no code with examples/gpt2."""

import torch
from transformers import AutoTokenizer, GPT2LMHeadModel


def train(model, loss_of, steps, lr, clip, after_step=lambda step: None):
    """The loss before each of some AdamW steps. `loss_of` takes the step, from 0."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0.01)
    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_of(step)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        assert step or norm > clip, "the clipping would go untested"
        optimizer.step()
        losses.append(loss.item())
        after_step(step + 1)
    return losses


def finetune(name, text, *, steps, batch, sequence, lr, clip, dtype=None, on_evaluation=None):
    """The trained model, in which dropout is off, and its losses.

    `on_evaluation` gets each step's number and then the loss of the text's last batch.
    """
    model = GPT2LMHeadModel.from_pretrained(name).eval()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    windows = tokens.unfold(0, sequence + 1, 1)

    def loss_on(rows):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            logits = model(rows[:, :-1], use_cache=False).logits
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())

    def loss_of(step):
        starts = [(step * batch + row) * sequence % len(windows) for row in range(batch)]
        return loss_on(windows[starts])

    @torch.no_grad()
    def evaluate(step):
        if on_evaluation is not None:
            last = tokens[-batch * sequence - 1 :].unfold(0, sequence + 1, sequence)
            on_evaluation(step, loss_on(last).item())

    return model, train(model, loss_of, steps, lr, clip, evaluate)


def greedy_sample(model, name, prompt, length):
    tokenizer = AutoTokenizer.from_pretrained(name)
    start = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**start, max_new_tokens=length, do_sample=False, pad_token_id=0)
    return tokenizer.decode(tokens[0], skip_special_tokens=True)
