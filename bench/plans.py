"""What sharing and saved plans spare GPT-2: memory, and the wait for a result."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any

from packing_plans import ROOT, tokens

from plait import Tensor, nn

SIZES = {  # Of GPT-2's Config, and of models.py's GPT.
    "full": ((50257, 1024, 768, 3072, 12, 12), "gpt-medium"),
    "tiny": ((500, 1024, 48, 192, 2, 4), "gpt-small"),
}
LENGTHS = [16, 32, 64, 96, 128, 192, 256, 512]


class Step(nn.Graph):
    """The next token's logits."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def build(self, batch: Tensor) -> Any:
        return self.model.logits(self.model.features(batch)[:, -1])


def gpt2(size: str) -> Any:
    source = import_module("model")
    return source.GPT2(source.Config(*SIZES[size][0]))


def print_peak_resident(size: str, lengths: list[int]) -> None:
    model = gpt2(size)
    model.initialize()
    graphs = [Step(model) for _ in lengths]
    graphs[0].enable_shared()
    for graph, length in zip(graphs, lengths, strict=True):
        if graph is not graphs[0]:
            graph.share_from(graphs[0])
        graph(tokens(1, length))
    for graph, length in zip(graphs, lengths, strict=True):
        graph(tokens(1, length))
    print(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def run(command: list[Any], **environment: str) -> list[float]:
    """The numbers that it prints, and then the seconds that the whole process takes."""
    start = time.perf_counter()
    output = subprocess.check_output(list(map(str, command)), env=os.environ | environment)
    return [*map(float, output.split()), time.perf_counter() - start]


def report_memory(size: str) -> None:
    every, largest = (
        run([sys.executable, __file__, "--size", size, "--resident", *lengths])[0] / 1024
        for lengths in (LENGTHS, LENGTHS[-1:])
    )
    print(
        f"resident with {len(LENGTHS)} shapes: {every:.0f} MiB; with the largest alone "
        f"{largest:.0f} MiB; {every / largest:.3f} of it (target: 1.05)"
    )


def report_first_results(size: str) -> None:
    peers, name = ROOT / "bench" / "peers", SIZES[size][1]
    with tempfile.TemporaryDirectory() as folder:
        ours = [sys.executable, peers / "first_result_plait.py", name, Path(folder, "plan")]
        torch = [ROOT / ".peers" / "bin" / "python", peers / "first_result_torch.py", name]
        rows = {"plait, compiling": run(ours), "plait, from a saved plan": run(ours)}
        for cache in ("cold", "warm"):
            rows[f"torch.compile, {cache} cache"] = run(torch, TORCHINDUCTOR_CACHE_DIR=folder)
    for label, (result, process) in rows.items():
        print(f"first result of {name}, {label}: {result:.3f} s; whole process {process:.2f} s")


def main() -> None:
    reports = {"memory": report_memory, "first": report_first_results}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=reports)
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--resident", type=int, nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.resident:
        return print_peak_resident(args.size, args.resident)
    for name in [args.only] if args.only else reports:
        reports[name](args.size)


if __name__ == "__main__":
    main()
