"""What one PyTorch process gives. It shares only the random masks with examples/bert."""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer, BertForMaskedLM

sys.path.append(str(Path(__file__).parents[2] / "examples"))
sys.path.append(str(Path(__file__).parents[1]))

from bert import masking

from examples.gpt2_reference import train


def finetune(name, text, *, steps, batch, sequence, lr, clip):
    """The trained model, in which dropout is off, and its losses."""
    model = BertForMaskedLM.from_pretrained(name).eval()
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = np.array(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    specials = masking.Specials(
        tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.mask_token_id
    )

    def loss_of(step):
        sizes = {"step": step, "batch": batch, "sequence": sequence, "seed": 0}
        arrays = masking.batch_at(tokens, specials, model.config.vocab_size, **sizes)
        shown, places, targets = map(torch.from_numpy, arrays)
        return model(shown, labels=torch.full_like(shown, -100).scatter(1, places, targets)).loss

    return model, train(model, loss_of, steps, lr, clip)
