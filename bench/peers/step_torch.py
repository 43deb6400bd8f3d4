"""A training step's time and peak memory under PyTorch, as JSON from rank 0.

Usage: step_torch.py WORKLOAD dp|tp eager|compile
"""

import json
import sys
from functools import partial

import torch
import torch.distributed as dist
import workloads
from timing import median_us, peak_resident_mib
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

name, layout, way = sys.argv[1:]
dist.init_process_group("gloo")
ranks = dist.get_world_size()
model, rows = workloads.build_model(torch, name), workloads.global_batch(name, ranks)
batch = workloads.make_batch(torch, name, rows if layout == "tp" else rows // ranks)
if way == "compile" and not workloads.is_gpt(name):
    model = model.to(memory_format=torch.channels_last)
    batch = batch[0].contiguous(memory_format=torch.channels_last), batch[1]
if layout == "tp":
    mesh = init_device_mesh("cpu", (ranks,))
    for block in model.blocks:
        plan = {k: ColwiseParallel() for k in ("q", "k", "v", "up")}
        parallelize_module(block, mesh, plan | {k: RowwiseParallel() for k in ("o", "down")})
else:
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
# The fused AdamW cannot take a mix of DTensors and plain tensors.
optimizer = workloads.make_optimizer(torch, name, model, fused=layout != "tp")
if way == "compile":
    model = torch.compile(model)

step = partial(workloads.eager_step, model, optimizer, batch)
time = median_us(step, workloads.calls_per_round(name), dist.barrier)
memory = torch.tensor(peak_resident_mib())
dist.all_reduce(memory, dist.ReduceOp.MAX)
if dist.get_rank() == 0:
    print(json.dumps({"ms": time / 1e3, "MiB": memory.item()}))
dist.destroy_process_group()
