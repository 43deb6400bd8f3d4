"""The best rate, in GFLOP/s, of oneDNN's float32 product on one core, as JSON from rank 0.

All ranks multiply at once, as they do in a step.
"""

import ctypes
import ctypes.util
import json
from functools import partial

import numpy as np
from mpi4py import MPI
from timing import median_us

sgemm = ctypes.CDLL(ctypes.util.find_library("dnnl")).dnnl_sgemm
integer, real, matrix = ctypes.c_int64, ctypes.c_float, [ctypes.c_void_p, ctypes.c_int64]
sgemm.argtypes = [*[ctypes.c_char] * 2, *[integer] * 3, real, *matrix * 2, real, *matrix]


def rate(side):
    arrays = np.random.default_rng(0).random((3, side, side), np.float32)
    a, b, c = ((array.ctypes.data, side) for array in arrays)
    multiply = partial(sgemm, b"N", b"N", side, side, side, 1, *a, *b, 0, *c)
    return 2 * side**3 / median_us(multiply, 4, MPI.COMM_WORLD.Barrier) / 1e3


best = max(map(rate, (480, 960, 1440)))
if MPI.COMM_WORLD.rank == 0:
    print(json.dumps({"GFLOP/s": best}))
