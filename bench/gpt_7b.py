"""A training step of a GPT of 7 billion parameters, split by data, tensor and pipeline.

It is for `plait plan`: a mesh of 4 stages and 8 tensor-parallel ranks takes any multiple of 32.
"""

from __future__ import annotations

import argparse
import sys
from importlib import import_module
from pathlib import Path

import numpy as np

import plait as flow
from plait.nn.graph import GraphModule
from plait.sbp import broadcast, split

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "examples"), str(ROOT / "examples" / "gpt2")]
layouts, source = import_module("layouts"), import_module("model")

SEQUENCE = 2048


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", type=int, default=4)
    parser.add_argument("--tp-size", type=int, default=8)
    parser.add_argument("--micro-batches", type=int, default=16)
    args = parser.parse_args()
    meshes = np.arange(flow.env.get_world_size()).reshape(args.stages, -1, args.tp_size)
    stages = tuple(flow.placement("cuda", mesh) for mesh in meshes)

    config = source.Config(50257, SEQUENCE, 4096, 16384, 34, 32, dropout=0.1)
    model = layouts.WithDistantHead(config)
    model.initialize()
    rules = {name: (broadcast, sbp) for name, sbp in layouts.TENSOR_PARALLEL.items()}
    pipeline = layouts.Pipeline(stages[0], (split(0), broadcast), rules, stages)
    pipeline.lay_out(model)
    print(f"{sum(each.numel() for each in model.parameters()):,} parameters")

    optimizer = flow.optim.AdamW(model.parameters())
    steps = import_module("common.step")
    graph = steps.Compiled(steps.Step(model, optimizer, 1.0, flow.bfloat16), args.micro_batches)
    graph.config.enable_zero(stage=1)
    for block in graph.model.h:
        block.to(GraphModule).activation_checkpointing = True
    tokens = np.zeros((2 * meshes.shape[1] * args.micro_batches, SEQUENCE), np.int64)
    graph(pipeline.batch_of(tokens), pipeline.batch_of(tokens))


if __name__ == "__main__":
    main()
