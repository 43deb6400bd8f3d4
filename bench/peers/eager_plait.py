"""The times (us) of two eager ops on 8 x 8 tensors of plait, as JSON from rank 0."""

import json
from functools import partial

import numpy as np
from timing import median_us

import plait as flow
from plait.sbp import broadcast, split

n = flow.env.get_world_size()
everywhere = flow.placement.all("cpu")
x = flow.ones(8 // n, 8).to_global(everywhere, split(0))
w = flow.ones(8, 8).to_global(everywhere, broadcast)
copy = partial(np.copyto, *np.ones((2, 8 // n, 8), np.float32))
works = {"add": lambda: x + x, "matmul": lambda: x @ w, "memcpy": copy}
# Ten times DTensor's calls, so that both sides average the machine's moods over as long.
out = {name: median_us(work, 200_000) for name, work in works.items()}
if flow.env.get_rank() == 0:
    print(json.dumps(out))
