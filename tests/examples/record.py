"""Makes data/ with PyTorch and transformers. Run: .peers/bin/python tests/examples/record.py"""

import json
import runpy
from pathlib import Path

import gpt2_reference
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

DATA = Path(__file__).with_name("data")
PEER_MODELS = Path(__file__).parents[2] / "bench" / "peers" / "models.py"
END = "<|endoftext|>"


def scramble(model):
    """Moves biases and scales off 0 and 1, where a mistake in them would not show."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)


def make_tiny_gpt2(folder, text):
    """No size divides evenly by 2: neither the vocabulary, the heads nor the hidden units."""
    pairs = tokenizers.ByteLevelBPETokenizer()
    pairs.train_from_iterator([text], vocab_size=281, special_tokens=[END], show_progress=False)
    spec = json.loads(pairs.to_str())["model"]
    merges = [tuple(each) for each in spec["merges"]]
    transformers.GPT2Tokenizer(vocab=spec["vocab"], merges=merges).save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=len(spec["vocab"]), n_positions=24, n_embd=12, n_inner=23, n_layer=2, n_head=3,
        bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    model = transformers.GPT2LMHeadModel(config)
    scramble(model)
    model.save_pretrained(folder)


def record_finetuning():
    folder, text = DATA / "tiny-gpt2", (DATA / "text.txt").read_text("utf-8")
    make_tiny_gpt2(folder, text)
    flags = {"steps": 10, "batch": 4, "sequence": 16, "lr": 0.01, "clip": 0.5}
    model, losses = gpt2_reference.finetune(folder, text, **flags)
    save_file(model.transformer.state_dict(), DATA / "tuned.safetensors")
    untuned = transformers.GPT2LMHeadModel.from_pretrained(folder)
    greedy = gpt2_reference.greedy_sample(untuned, folder, "The rope", 12)
    with torch.no_grad():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        logits = untuned(**tokenizer("The rope", return_tensors="pt")).logits[0, -1]
    likeliest = logits.topk(3)
    top = {"tokens": likeliest.indices.tolist(), "logits": likeliest.values.tolist()}
    return {"flags": flags, "losses": losses, "prompt": "The rope", "greedy": greedy, "top": top}


def record_peer_gpt():
    sizes = {"layers": 2, "width": 8, "heads": 2, "seq": 6, "vocab": 11}
    model = runpy.run_path(str(PEER_MODELS))["gpt"](torch, **sizes)
    scramble(model)
    save_file(model.state_dict(), DATA / "peer-gpt.safetensors")
    rows = torch.randint(sizes["vocab"], (4, sizes["seq"] + 1))
    settings = {"steps": 6, "lr": 0.01, "clip": 0.25}
    losses = gpt2_reference.train(model, lambda _: model(rows[:, :-1], rows[:, 1:]), **settings)
    return {"sizes": sizes, "rows": rows.tolist(), **settings, "losses": losses}


if __name__ == "__main__":
    torch.manual_seed(0)
    recorded = {
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "finetune": record_finetuning(),
        "peer_gpt": record_peer_gpt(),
    }
    (DATA / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")
