"""The times (us) of four changes of layout of a square float32 tensor, as JSON from rank 0.

Usage: boxing.py plait|mpi SIDE... MPI's collectives write into buffers that are made beforehand.
"""

import json
import sys
from functools import partial

import numpy as np
from timing import median_us, peak_resident_mib

if sys.argv[1] == "plait":
    import plait as flow
    from plait.sbp import broadcast, partial_sum, split

    rank, ranks, barrier = flow.env.get_rank(), flow.env.get_world_size(), flow.comm.barrier

    def moves(side):
        everywhere = flow.placement.all("cpu")
        addends = flow.ones(side, side).to_global(everywhere, partial_sum)
        rows = flow.ones(side // ranks, side).to_global(everywhere, split(0))

        def move(tensor, sbp):
            return lambda: tensor.to_global(sbp=sbp)

        return {
            "P to B": move(addends, broadcast),
            "S(0) to B": move(rows, broadcast),
            "P to S(0)": move(addends, split(0)),
            "S(0) to S(1)": move(rows, split(1)),
        }

else:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    rank, ranks, barrier = world.rank, world.size, world.Barrier

    def moves(side):
        share = side // ranks
        whole, whole_out = (np.ones((side, side), np.float32) for _ in range(2))
        rows, rows_out, blocks = (np.ones((share, side), np.float32) for _ in range(3))

        def to_columns():
            by_rank = rows.reshape(share, ranks, share).transpose(1, 0, 2)
            np.copyto(blocks.reshape(by_rank.shape), by_rank)
            world.Alltoall(blocks, rows_out)

        return {
            "P to B": lambda: world.Allreduce(whole, whole_out),
            "S(0) to B": lambda: world.Allgather(rows, whole_out),
            "P to S(0)": lambda: world.Reduce_scatter_block(whole, rows_out),
            "S(0) to S(1)": to_columns,
            "memcpy": partial(np.copyto, whole_out, whole),
        }


figures = {}
for side in map(int, sys.argv[2:]):
    calls = min(max((1 << 26) // side**2, 2), 80_000 // ranks**2)
    for name, move in moves(side).items():
        figures[f"{name} {side}"] = median_us(move, calls, barrier)
figures["MiB"] = peak_resident_mib()
if rank == 0:
    print(json.dumps(figures))
