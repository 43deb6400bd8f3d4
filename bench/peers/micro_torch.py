"""The `eager` or `boxing` times (us) of PyTorch DTensor on Gloo, as JSON from rank 0."""

import json
import sys
from functools import partial

import torch
import torch.distributed as dist
from timing import BOXING_SIDES, calls_for, median_us
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

torch.set_num_threads(1)
dist.init_process_group("gloo")
n = dist.get_world_size()
mesh = init_device_mesh("cpu", (n,))


def box(tensor, target):
    return tensor.redistribute(mesh, [target]).to_local()


out = {}
if "eager" in sys.argv:
    local = torch.ones(8 // n, 8)
    x = DTensor.from_local(local, mesh, [Shard(0)])
    w = DTensor.from_local(torch.ones(8, 8), mesh, [Replicate()])
    out["add local"] = median_us(lambda: local + local, 5000)
    out["add"] = median_us(lambda: x + x, 2000)
    out["matmul"] = median_us(lambda: x @ w, 2000)
if "boxing" in sys.argv:
    for size, side in BOXING_SIDES.items():
        p = DTensor.from_local(torch.ones(side, side), mesh, [Partial()])
        s = DTensor.from_local(torch.ones(side // n, side), mesh, [Shard(0)])
        cases = {
            "P>B": (p, Replicate()),
            "S0>B": (s, Replicate()),
            "P>S0": (p, Shard(0)),
            "S0>S1": (s, Shard(1)),
        }
        for name, (t, dst) in cases.items():
            out[f"{name} {size}"] = median_us(partial(box, t, dst), calls_for(side), dist.barrier)
if dist.get_rank() == 0:
    print(json.dumps(out))
dist.destroy_process_group()
