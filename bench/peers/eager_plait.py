"""The times (us) of two eager ops on 8 x 8 tensors of plait, as JSON from rank 0."""

import json

from timing import median_us

import plait as flow
from plait.sbp import broadcast, split

n = flow.env.get_world_size()
everywhere = flow.placement.all("cpu")
x = flow.ones(8 // n, 8).to_global(everywhere, split(0))
w = flow.ones(8, 8).to_global(everywhere, broadcast)
out = {"add": median_us(lambda: x + x, 10000), "matmul": median_us(lambda: x @ w, 10000)}
if flow.env.get_rank() == 0:
    print(json.dumps(out))
