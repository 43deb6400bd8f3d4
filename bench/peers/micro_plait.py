"""The `eager` or `boxing` times (us) of plait, as JSON from rank 0."""

import json
import sys
from functools import partial

from timing import BOXING_SIDES, calls_for, median_us

import plait as flow
from plait.sbp import broadcast, partial_sum, split

n = flow.env.get_world_size()
everywhere = flow.placement.all("cpu")


def box(tensor, target):
    return tensor.to_global(sbp=target).to_local()


out = {}
if "eager" in sys.argv:
    local = flow.ones(8 // n, 8)
    x = local.to_global(everywhere, split(0))
    w = flow.ones(8, 8).to_global(everywhere, broadcast)
    out["add local"] = median_us(lambda: local + local, 5000)
    out["add"] = median_us(lambda: x + x, 2000)
    out["matmul"] = median_us(lambda: x @ w, 2000)
if "boxing" in sys.argv:
    for size, side in BOXING_SIDES.items():
        p = flow.ones(side, side).to_global(everywhere, partial_sum)
        s = flow.ones(side // n, side).to_global(everywhere, split(0))
        cases = {
            "P>B": (p, broadcast),
            "S0>B": (s, broadcast),
            "P>S0": (p, split(0)),
            "S0>S1": (s, split(1)),
        }
        for name, (t, dst) in cases.items():
            out[f"{name} {size}"] = median_us(
                partial(box, t, dst), calls_for(side), flow.comm.barrier
            )
if flow.env.get_rank() == 0:
    print(json.dumps(out))
