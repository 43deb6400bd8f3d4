"""The C++ suites of the kernels, each in a process of its own so that a fault stays there."""

from __future__ import annotations

import subprocess
from functools import partial

import cases


def check(program: str, pattern: str) -> int:
    words = [program, "--gtest_brief=1", f"--gtest_filter={pattern}"]
    run = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(run.stdout)
    assert run.returncode == 0, f"status {run.returncode}\n{run.stdout[:3000]}"
    return int(run.stdout.partition("[  PASSED  ]")[2].split()[0])


if __name__ == "__main__":
    parser = cases.parser()
    parser.add_argument("program")
    flags = parser.parse_args()
    listing = subprocess.check_output([flags.program, "--gtest_list_tests"], text=True)
    suites = [line for line in listing.splitlines() if line.endswith(".") and " " not in line]
    chosen = suites[-2:] if flags.small else suites
    cases.run(((name, partial(check, flags.program, f"{name}*")) for name in chosen), flags)
