"""Seconds from a GPT of models.py to its first result under torch.compile. Argument: its size."""

import sys
import time

import models
import torch

layers, width, heads, seq, batch, vocab = models.GPT_SIZES[sys.argv[1]]
model = models.gpt(torch, layers, width, heads, seq, vocab)
tokens = torch.zeros(batch, seq, dtype=torch.int64)
start = time.perf_counter()
with torch.no_grad():
    torch.compile(model)(tokens, tokens).item()
print(time.perf_counter() - start)
