"""Times `import plait` in new interpreters that have just imported NumPy."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys

TARGET_MS = 50
PROGRAM = """
from time import perf_counter
start = perf_counter()
import numpy
middle = perf_counter()
import plait
print(middle - start, perf_counter() - middle)
"""


def measure(python: str) -> list[float]:
    """NumPy's import and what plait's adds, in milliseconds."""
    output = subprocess.check_output([python, "-P", "-c", PROGRAM], text=True)
    return [float(seconds) * 1e3 for seconds in output.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="the interpreter (this one)")
    parser.add_argument("--repeats", type=int, default=21, help="interpreters (default: 21)")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")

    measure(args.python)  # The first one may read from the disk.
    numpy, plait = zip(*(measure(args.python) for _ in range(args.repeats)), strict=True)
    print("| import            | median (ms) | least (ms) | target (ms) |")
    print("| ----------------- | ----------: | ---------: | ----------: |")
    for name, times, target in (("numpy", numpy, ""), ("plait, after that", plait, TARGET_MS)):
        median = statistics.median(times)
        print(f"| {name:<17} | {median:11.1f} | {min(times):10.1f} | {target:>11} |")


if __name__ == "__main__":
    main()
