"""The step time of a GPT of models.py under PyTorch. Arguments: its size, and dp or tp."""

import json
import sys

import models
import torch
import torch.distributed as dist
from timing import median_us
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

name, mode = sys.argv[1:3]
dist.init_process_group("gloo")
n = dist.get_world_size()
layers, width, heads, seq, batch, vocab = models.GPT_SIZES[name]
model = models.gpt(torch, layers, width, heads, seq, vocab)
tokens = torch.randint(vocab, (batch if mode == "tp" else batch // n, seq))
if mode == "tp":
    mesh = init_device_mesh("cpu", (n,))
    for block in model.blocks:
        plan = {k: ColwiseParallel() for k in ("q", "k", "v", "up")}
        parallelize_module(block, mesh, plan | {k: RowwiseParallel() for k in ("o", "down")})
else:
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
# The fused AdamW cannot take a mix of DTensors and plain tensors.
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=mode != "tp")


def step():
    optimizer.zero_grad()
    model(tokens, tokens).backward()
    optimizer.step()


time = median_us(step, 20 if name == "gpt-small" else 1, dist.barrier)
if dist.get_rank() == 0:
    print(json.dumps({"step (ms)": time / 1e3}))
dist.destroy_process_group()
