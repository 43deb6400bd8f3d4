"""Runs the workloads of bench/peers under plait and PyTorch in turn, and prints the ratios."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RANKS = "2"
LAUNCHERS = {
    "plait": [str(ROOT / ".venv/bin/plait"), "launch", "-n", RANKS],
    "torch": [
        str(ROOT / ".peers/bin/torchrun"),
        *("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", RANKS),
    ],
}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}

Figures = dict[str, float]


@dataclass(frozen=True)
class Workload:
    """A pair of scripts, STEM_plait.py and STEM_torch.py, that print their figures as JSON."""

    stem: str
    arguments: tuple[str, ...] = ()
    unit: str = ""
    """For figures whose names do not give it."""
    is_timed_whole: bool = False


def _finetune(layout: str) -> Workload:
    return Workload("finetune", ("distilbert/distilgpt2", "4", "128", layout))


WORKLOADS = {
    "distilgpt2": _finetune("dp"),
    "start-up": Workload("empty", is_timed_whole=True),
    "distilgpt2:tp": _finetune("tp"),
    "distilgpt2:zero": _finetune("zero"),
    **{
        ":".join(parts): Workload("gpt", parts)
        for size in ("gpt-small", "gpt-medium")
        for layout in ("dp", "tp")
        for parts in ((size, layout), (size, layout, "graph"))
    },
    "eager": Workload("micro", ("eager",), " (us)"),
    "boxing": Workload("micro", ("boxing",), " (us)"),
}
DEFAULT = ["distilgpt2", "start-up"]


def measure(side: str, workload: Workload) -> Figures:
    script = ROOT / "bench" / "peers" / f"{workload.stem}_{side}.py"
    command = [*LAUNCHERS[side], str(script), *workload.arguments]
    start = time.perf_counter()
    job = subprocess.run(command, env=os.environ | ONE_THREAD, capture_output=True, text=True)
    elapsed = time.perf_counter() - start
    if job.returncode:
        sys.exit(f"{job.stdout}{job.stderr}\nThis failed: {' '.join(command)}")
    if workload.is_timed_whole:
        return {"launch to exit (ms)": elapsed * 1e3}
    figures: Figures = json.loads(job.stdout.splitlines()[-1])
    return {name + workload.unit: value for name, value in figures.items()}


def compare(workload: Workload, repeats: int) -> list[tuple[str, float, float]]:
    """Each figure's median under plait and PyTorch. They take turns, so a drift hits both."""
    runs = [{side: measure(side, workload) for side in LAUNCHERS} for _ in range(repeats)]

    def median(side: str, figure: str) -> float:
        return statistics.median(run[side][figure] for run in runs)

    return [(each, median("plait", each), median("torch", each)) for each in runs[0]["plait"]]


def print_row(name: str, figure: str, ours: str, theirs: str, ratio: str) -> None:
    print(f"| {name:<19} | {figure:<24} | {ours:>9} | {theirs:>9} | {ratio:>15} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows",
        nargs="*",
        default=DEFAULT,
        help=f"all, or any of {', '.join(WORKLOADS)} (default: {' '.join(DEFAULT)})",
    )
    parser.add_argument("--repeats", type=int, default=3, help="jobs a side (default: 3)")
    args = parser.parse_args()
    rows = list(WORKLOADS) if args.rows == ["all"] else args.rows
    if unknown := [row for row in rows if row not in WORKLOADS]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not all(os.path.exists(command[0]) for command in LAUNCHERS.values()):
        sys.exit("Run `make peers` first: it sets up plait and PyTorch.")

    print(f"{RANKS} ranks of 1 thread, median of {args.repeats}. Above 1, plait is ahead.\n")
    print_row("workload", "figure", "plait", "PyTorch", "PyTorch / plait")
    print_row("-" * 19, "-" * 24, "-" * 8 + ":", "-" * 8 + ":", "-" * 14 + ":")
    for row in rows:
        for figure, ours, theirs in compare(WORKLOADS[row], args.repeats):
            digits = 2 if ours < 100 else 0
            print_row(
                row, figure, f"{ours:.{digits}f}", f"{theirs:.{digits}f}", f"{theirs / ours:.2f}"
            )


if __name__ == "__main__":
    main()
