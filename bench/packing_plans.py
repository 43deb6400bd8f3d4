"""How near the chunks of real training graphs come to their lower bounds."""

from __future__ import annotations

import argparse
import runpy
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

import plait as flow
from plait import Tensor, nn
from plait.nn.graph import GraphModule

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "examples"), str(ROOT / "examples" / "gpt2")]

PEER_MODELS = runpy.run_path(str(ROOT / "bench" / "peers" / "models.py"))

Task = tuple[nn.Module, list[Tensor]]  # A model that returns its loss, and a batch.


def tokens(*shape: int) -> Tensor:
    return flow.zeros(*shape, dtype=flow.int64)


def resnet(batch: int, side: int) -> Task:
    return PEER_MODELS["resnet"](flow), [flow.zeros(batch, 3, side, side), tokens(batch)]


def gpt(layers: int, width: int, vocabulary: int, batch: int, sequence: int) -> Task:
    model = PEER_MODELS["gpt"](flow, layers, width, 4, sequence, vocabulary)
    return model, [tokens(batch, sequence)] * 2


def gpt2(batch: int, sequence: int) -> Task:
    source = import_module("model")
    model = source.GPT2(source.Config(50257, 1024, 768, 3072, 12, 12))
    return model, [tokens(batch, sequence)] * 2


def bert(batch: int, sequence: int) -> Task:
    source, asked = import_module("bert.model"), tokens(batch, sequence * 15 // 100)
    model = source.BERT(source.Config(30522, 512, 2, 768, 3072, 12, 12))
    return model, [tokens(batch, sequence), asked, asked]


TASKS: dict[str, Callable[[], Task]] = {
    "gpt-4x128": partial(gpt, 4, 128, 256, 4, 32),
    "gpt-4x512": partial(gpt, 4, 512, 4096, 8, 128),
    "gpt-48x128": partial(gpt, 48, 128, 256, 4, 32),
    "gpt2-2x32": partial(gpt2, 2, 32),
    "gpt2-4x128": partial(gpt2, 4, 128),
    "bert-2x32": partial(bert, 2, 32),
    "bert-8x128": partial(bert, 8, 128),
    "resnet50-2x128": partial(resnet, 2, 128),
    "resnet50-4x224": partial(resnet, 4, 224),
}
OPTIONS = ("plain", "accumulate", "recompute", "all, bfloat16")


def excess(task: Task, option: str) -> float:
    model, batch = task
    optimizer = flow.optim.AdamW(model.parameters())
    micro_batches = 1 if option in ("plain", "recompute") else 2
    steps = import_module("common.step")
    graph = steps.Compiled(steps.Step(model, optimizer, 1.0), micro_batches)
    if option in ("recompute", "all, bfloat16"):
        for module in graph.model.modules():
            if type(module).__name__ in ("Block", "Bottleneck"):
                module.to(GraphModule).activation_checkpointing = True
    graph.config.enable_amp(option == "all, bfloat16", dtype=flow.bfloat16)
    graph(*batch)
    report = graph.memory_report()
    return float(report.chunk / report.lower_bound - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(TASKS)} (default: all)")
    rows = parser.parse_args().rows or list(TASKS)
    if unknown := [row for row in rows if row not in TASKS]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(TASKS)}")
    print(f"{'above the bound':<16}" + "".join(f"{option:>15}" for option in OPTIONS))
    for row in rows:
        task = TASKS[row]()
        print(f"{row:<16}" + "".join(f"{excess(task, o):>15.2%}" for o in OPTIONS), flush=True)


if __name__ == "__main__":
    main()
