"""The best rate, in GFLOP/s, of oneDNN's float32 product on one core, as JSON from rank 0.

All ranks multiply at once, as they do in a step.
"""

import json

import numpy as np
import onednn
from mpi4py import MPI
from timing import median_us


def rate(side):
    arrays = np.random.default_rng(0).random((3, side, side), np.float32)
    multiply = onednn.product(*arrays)
    return 2 * side**3 / median_us(multiply, 4, MPI.COMM_WORLD.Barrier) / 1e3


best = max(map(rate, (480, 960, 1440)))
if MPI.COMM_WORLD.rank == 0:
    print(json.dumps({"GFLOP/s": best}))
