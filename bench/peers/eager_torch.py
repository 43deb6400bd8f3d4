"""The times (us) of two eager ops on 8 x 8 tensors of PyTorch DTensor, as JSON from rank 0."""

import json

import torch
import torch.distributed as dist
from timing import median_us
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh

torch.set_num_threads(1)
dist.init_process_group("gloo")
n = dist.get_world_size()
mesh = init_device_mesh("cpu", (n,))
x = DTensor.from_local(torch.ones(8 // n, 8), mesh, [Shard(0)])
w = DTensor.from_local(torch.ones(8, 8), mesh, [Replicate()])
out = {"add": median_us(lambda: x + x, 20_000), "matmul": median_us(lambda: x @ w, 20_000)}
if dist.get_rank() == 0:
    print(json.dumps(out))
dist.destroy_process_group()
