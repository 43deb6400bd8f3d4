"""Prints, as JSON from rank 0, the times of an all-reduce under `plait`, `mpi` or `gloo`.

Usage: all_reduce.py SIDE MIB. Each side sums float32 in place, which is the fastest way for all.
"""

import json
import sys
import time

import numpy as np
from timing import median_us

side, mebibytes = sys.argv[1], int(sys.argv[2])
count = mebibytes << 18

if side == "plait":
    import plait as flow

    rank, ranks, barrier = flow.env.get_rank(), flow.env.get_world_size(), flow.comm.barrier
    tensor = flow.ones(count)
    all_reduce, read = (lambda: flow.comm.all_reduce(tensor)), tensor.numpy
elif side == "gloo":
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank, ranks, barrier = dist.get_rank(), dist.get_world_size(), dist.barrier
    tensor = torch.ones(count)
    all_reduce, read = (lambda: dist.all_reduce(tensor)), tensor.numpy
else:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    rank, ranks, barrier = world.rank, world.size, world.Barrier
    array = np.ones(count, np.float32)
    all_reduce, read = (lambda: world.Allreduce(MPI.IN_PLACE, array)), (lambda: array)

all_reduce()
assert (read() == ranks).all()
CALLS, ROUNDS, WARM_UP = 4, 5, 2
start = time.process_time()
elapsed = median_us(all_reduce, CALLS, barrier, ROUNDS) / 1e3
busy = (time.process_time() - start) / (CALLS * ROUNDS + WARM_UP) * 1e3
if rank == 0:
    print(json.dumps({"elapsed": elapsed, "busy": busy}))
if side == "gloo":
    dist.destroy_process_group()
