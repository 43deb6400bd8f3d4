"""The time and the memory that `plait plan` takes for a GPT of 7 billion parameters."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = Path(__file__).with_name("gpt_7b.py")
MOST_SECONDS, MOST_BYTES = 30, 2 << 30


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder) / "plan"
        plait = Path(sys.executable).with_name("plait")
        start = time.perf_counter()
        process = subprocess.Popen(
            [plait, "plan", "-n", "256", "--nnodes", "32", "-o", saved, SCRIPT]
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, resident = time.perf_counter() - start, usage.ru_maxrss << 10
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit("The dry run failed.")
        print(
            f"\nplanned for 256 ranks and saved ({saved.stat().st_size / 2**20:.0f} MiB) in "
            f"{seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU), "
            f"{seconds / MOST_SECONDS:.2f} of the {MOST_SECONDS} s allowed, and in "
            f"{resident / 2**20:.0f} MiB, {resident / MOST_BYTES:.2f} of the 2 GiB"
        )


if __name__ == "__main__":
    main()
