"""Compiles a tensor-parallel model for two batch sizes, and saves it for serve.cpp."""

import argparse
from pathlib import Path

import numpy as np

import plait as flow
from plait import nn
from plait.sbp import broadcast, split


class Forward(nn.Graph):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(enable_get_runtime_state_dict=True)
        self.model = model

    def build(self, batch: flow.Tensor) -> flow.Tensor:
        scores: flow.Tensor = self.model(batch)
        return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where each rank writes its file")
    folder = parser.parse_args().folder
    rank, ranks = flow.env.get_rank(), flow.placement.all("cpu")

    flow.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 2))
    graph = Forward(flow.shard(model, ranks, {"0.*": split(0), "2.weight": split(1)}))
    for rows in (1, 3):
        values = np.arange(rows * 4, dtype=np.float32).reshape(rows, 4) / 10
        scores = graph(flow.tensor(values, placement=ranks, sbp=broadcast)).numpy()
        if rank == 0:
            print(f"batch of {rows}:", *scores.ravel())

    folder.mkdir(parents=True, exist_ok=True)
    flow.save(graph.runtime_state_dict(), folder / f"rank-{rank}.safetensors")


if __name__ == "__main__":
    main()
