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
from plait.nn import functional as F
from plait.nn.graph import GraphModule

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "examples"), str(ROOT / "examples" / "gpt2")]

Task = tuple[nn.Module, list[Tensor]]  # A model that returns its loss, and a batch.


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(normed(inputs, width, 1), nn.ReLU()),
            *(normed(width, width, 3, stride), nn.ReLU()),
            normed(width, 4 * width, 1),
        )
        self.skip = nn.Identity() if inputs == 4 * width else normed(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.skip(x))


class ResNet50(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.blocks, inputs = nn.Sequential(), 64
        for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for i in range(count):
                self.blocks.append(Bottleneck(inputs, width, 2 if i == 0 and width > 64 else 1))
                inputs = 4 * width
        self.head = nn.Linear(inputs, 1000)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.blocks(self.stem(images)).mean((2, 3))), labels)


def normed(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def tokens(*shape: int) -> Tensor:
    return flow.zeros(*shape, dtype=flow.int64)


def resnet(batch: int, side: int) -> Task:
    return ResNet50(), [flow.zeros(batch, 3, side, side), tokens(batch)]


def gpt(layers: int, width: int, vocabulary: int, batch: int, sequence: int) -> Task:
    make = runpy.run_path(str(ROOT / "bench" / "peers" / "models.py"))["gpt"]
    return make(flow, layers, width, 4, sequence, vocabulary), [tokens(batch, sequence)] * 2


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
    graph = import_module("common.graph").TrainingStep(model, optimizer, 1.0, micro_batches)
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
