"""Times `import plait` in new interpreters that have just imported NumPy."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys

TARGETS_MS = {"plait": 50}
# plait imports its larger parts on first use, so they have rows of their own.
MODULES = ["numpy", "plait", "plait.nn, plait.optim", "plait.nn.graph, plait.checkpoint"]
STEP = "start = perf_counter(); import {}; print(perf_counter() - start)"


def measure(python: str) -> list[float]:
    """What each import adds to those before it, in milliseconds."""
    program = "\n".join(["from time import perf_counter", *map(STEP.format, MODULES)])
    output = subprocess.check_output([python, "-P", "-c", program], text=True)
    return [float(seconds) * 1e3 for seconds in output.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="the interpreter (this one)")
    parser.add_argument("--repeats", type=int, default=21, help="interpreters (default: 21)")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")

    measure(args.python)  # The first one may read from the disk.
    runs = [measure(args.python) for _ in range(args.repeats)]
    print(f"| {'import, after those above':<32} | median (ms) | least (ms) | target (ms) |")
    print(f"| {'-' * 32} | ----------: | ---------: | ----------: |")
    for name, times in zip(MODULES, zip(*runs, strict=True), strict=True):
        median, target = statistics.median(times), TARGETS_MS.get(name, "")
        print(f"| {name:<32} | {median:11.1f} | {min(times):10.1f} | {target:>11} |")


if __name__ == "__main__":
    main()
