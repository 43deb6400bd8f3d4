"""Kills a random rank of a job at a random moment, again and again.

Every job must end with a report that names that rank, and leave no process and no file. Run it with
`.venv/bin/python scripts/soak.py`.
"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PLAIT = Path(sys.executable).with_name("plait")
HANG_SECONDS = 30
SHARED_MEMORY = Path("/dev/shm")

# Rank and process id come first, so that the kill can also land in the import or the first connect.
SCRIPT = """\
import os, subprocess
print(os.environ["RANK"], os.getpid())
subprocess.Popen(["sleep", "1000"], start_new_session=True)
import plait as flow
everyone = flow.placement.all("cpu")
while True:
    for size in 1, 1000, 1_000_000:
        x = flow.ones(size, placement=everyone, sbp=flow.sbp.partial_sum) * 3
        if x.to_global(sbp=flow.sbp.broadcast).to_local().sum().item() != 3 * size:
            print("wrong value")
"""


def processes_in(folder: Path) -> list[int]:
    """Every process of a job has the job's own folder as its working directory."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with contextlib.suppress(OSError):
            if link.readlink() == folder:
                found.append(int(link.parent.name))
    return found


def run_once(chance: random.Random, folder: Path) -> str | None:
    """Returns what went wrong, if anything did."""
    ranks = chance.randint(2, 4)
    victim, delay = chance.randrange(ranks), chance.uniform(0, 1)
    transport = chance.choice(["shm", "tcp"])
    script = folder / "job.py"
    script.write_text(SCRIPT)
    shared_before = set(SHARED_MEMORY.iterdir())

    with subprocess.Popen(
        [PLAIT, "launch", "-n", str(ranks), script],
        cwd=folder,
        env=os.environ | {"PLAIT_TRANSPORT": transport, "TMPDIR": str(folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        assert job.stdout is not None
        started = [job.stdout.readline().split() for _ in range(ranks)]
        pids = {int(rank): int(pid) for rank, pid in started}
        time.sleep(delay)
        os.kill(pids[victim], signal.SIGKILL)
        try:
            out, err = job.communicate(timeout=HANG_SECONDS)
        except subprocess.TimeoutExpired:
            job.kill()
            out, err = "", "it hung"
        left = processes_in(folder)
        for pid in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    files = (set(folder.iterdir()) - {script}) | (set(SHARED_MEMORY.iterdir()) - shared_before)
    named = err.startswith(f"plait: rank {victim} was killed by SIGKILL\n")
    if named and err.count("plait: ") == 1 and job.returncode == 137 and not (out or left or files):
        return None
    return (
        f"rank {victim} of {ranks} on {transport}, killed after {delay:.3f} s: status "
        f"{job.returncode}, processes left {left}, files left {sorted(files)}\n{out}{err}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    chance = random.Random(options.seed)
    failures = 0
    for run in range(1, options.runs + 1):
        with tempfile.TemporaryDirectory() as folder:
            problem = run_once(chance, Path(folder).resolve())
        if problem is not None:
            failures += 1
            print(f"run {run}: {problem}", flush=True)
        if run % 20 == 0 or run == options.runs:
            print(f"{run} runs, {failures} failed", flush=True)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
