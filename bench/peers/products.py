"""The times (us) of a linear layer's three products under plait and oneDNN, as JSON.

Each argument is ROWSxINPUTSxOUTPUTS.
"""

import json
import operator
import sys
from functools import partial

import numpy as np
import onednn
from timing import median_us

import plait as flow

figures = {}
for size in sys.argv[1:]:
    rows, inputs, outputs = map(int, size.split("x"))
    x, weight, dy = flow.rand(rows, inputs), flow.rand(outputs, inputs), flow.rand(rows, outputs)
    calls = max(10**9 // (rows * inputs * outputs), 2)
    figures[f"plait {size}"] = figures[f"oneDNN {size}"] = 0
    for a, b in (x, weight.T), (dy, weight), (dy.T, x):
        out = np.ones((a.shape[0], b.shape[1]), np.float32)
        figures[f"plait {size}"] += median_us(partial(operator.matmul, a, b), calls)
        figures[f"oneDNN {size}"] += median_us(onednn.product(a.numpy(), b.numpy(), out), calls)
print(json.dumps(figures))
