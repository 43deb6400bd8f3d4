"""Writes the plan of every sample call into a folder, as the fuzzer's first inputs."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import plait as flow
from support.graph_sweep import CASES, prepared

HEADER_BYTES = 32

for number, expression in enumerate(CASES):
    graph, _ = prepared(expression, flow.placement("cpu", [0]) if number % 5 == 0 else None)
    try:
        plan = graph._compile((), {}).executor.plan
    except RuntimeError:  # It needs a value, or mixes local and global tensors.
        continue
    Path(sys.argv[1], f"seed-{number}").write_bytes(plan.to_bytes()[HEADER_BYTES:])

# No sample call has run-time scalars or an update.
training = flow.load(Path(__file__).parents[1] / "data" / "v1" / "adam.safetensors")["exe_plan"]
Path(sys.argv[1], "seed-training").write_bytes(training.numpy().tobytes()[HEADER_BYTES:])
