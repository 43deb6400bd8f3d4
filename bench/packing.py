"""How near the memory planner comes to the lower bound, on CSV files or on generated problems.

The search was tuned on MiniMalloc's challenging problems and on the default seed, so use another
`--seed` for a fair figure.
"""

from __future__ import annotations

import argparse
import csv
import itertools
import random
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import plait as flow

Buffer = tuple[int, int, int]  # first, end, size
SIDE, UNIT = 1024, 1024  # A generated problem fills SIDE steps of SIDE * UNIT bytes.


def read_problem(path: Path) -> list[Buffer]:
    try:
        with path.open(newline="") as file:
            rows = list(csv.DictReader(file))
        return [(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in rows]
    except (OSError, KeyError, TypeError, ValueError) as error:
        sys.exit(f"{path} is not a CSV file with the columns lower, upper and size: {error}")


def perfect_problem(count: int, seed: int) -> list[Buffer]:
    """Pieces of a rectangle, so the bound can be met. Pinwheels leave no cut straight across."""
    rng = random.Random(seed)
    pieces = [(0, SIDE, SIDE)]
    while len(pieces) < count:
        room = [(end - first - 2) * (size - 2) * (size > 2) for first, end, size in pieces]
        [index] = rng.choices(range(len(pieces)), [max(each, 0) ** 0.5 for each in room])
        first, end, size = pieces.pop(index)
        early, late = sorted(rng.sample(range(first + 1, end), 2))
        low, high = sorted(rng.sample(range(1, size), 2))
        pinwheel = [
            (first, late, low),
            (late, end, high),
            (early, end, size - high),
            (first, early, size - low),
            (early, late, high - low),
        ]
        in_turn = [(first, early, size), (early, end, size)]
        stacked = [(first, end, low), (first, end, size - low)]
        pieces += rng.choice([pinwheel, in_turn, stacked])
    rng.shuffle(pieces)
    return [(first, end, size * UNIT) for first, end, size in pieces]


def lower_bound(buffers: list[Buffer]) -> int:
    changes = sorted(each for a, b, size in buffers for each in ((a, size), (b, -size)))
    return max(itertools.accumulate((change for _, change in changes), initial=0))


def checked_peak(buffers: list[Buffer], offsets: list[int]) -> int:
    first, end, size = np.array(buffers).T
    low, high = np.array(offsets), offsets + size
    for i in range(len(buffers)):
        together = np.maximum(first, first[i]) < np.minimum(end, end[i])
        if (together & (np.maximum(low, low[i]) < np.minimum(high, high[i]))).sum() > 1:
            sys.exit(f"buffer {i} overlaps another")
    return int(high.max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="CSV files, or folders of them")
    parser.add_argument("--seconds", type=float, default=2, help="for a problem (default: 2)")
    parser.add_argument("--seed", type=int, default=0, help="of the problems made without paths")
    args = parser.parse_args()
    files = [f for path in args.paths for f in (sorted(path.glob("*.csv")) or [path])]
    problems = {str(file): read_problem(file) for file in files} or {
        f"perfect-{count}": perfect_problem(count, args.seed + count)
        for count in range(100, 451, 50)
    }

    print("The peak over the lower bound, and the seconds taken.\n")
    print(f"{'problem':<24}{'buffers':>8}{'default effort':>18}{f'seconds={args.seconds:g}':>18}")
    ratios: dict[float | None, list[float]] = {None: [], args.seconds: []}
    for name, buffers in problems.items():
        if not (bound := lower_bound(buffers)):
            sys.exit(f"{name} has nothing to pack")
        row = f"{Path(name).name:<24}{len(buffers):>8}"
        for seconds, column in ratios.items():
            start = time.perf_counter()
            offsets = flow.memory.pack(buffers, seconds)
            elapsed = time.perf_counter() - start
            column.append(checked_peak(buffers, offsets) / bound)
            row += f"{column[-1]:>11.3f}{elapsed:>7.3f}"
        print(row, flush=True)
    means = "".join(f"{statistics.geometric_mean(each):>11.3f}{'':7}" for each in ratios.values())
    print(f"{'geometric mean':<32}{means}".rstrip())


if __name__ == "__main__":
    main()
