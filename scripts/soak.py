"""Kills a random rank of a job at a random moment, again and again.

Every job must end with a report that names that rank, and leave no process and no file. Run it with
`.venv/bin/python scripts/soak.py`.
"""

import argparse
import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PLAIT = Path(sys.executable).with_name("plait")
HANG_SECONDS = 30

# Rank and process id come first, so that the kill can also land in the import or the first connect.
SCRIPT = """\
import os, subprocess
print(os.environ["RANK"], os.getpid())
subprocess.Popen(["sleep", "1000"], start_new_session=True)
import plait as flow
everyone = flow.placement.all("cpu")
flow.comm.barrier()
print("joined")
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


def shared_files_of(pids: list[int]) -> set[Path]:
    """Other programs use /dev/shm too, so only what these processes have mapped counts."""
    maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in pids)
    return set(map(Path, re.findall(r"/dev/shm/\S+", maps)))


def run_once(chance: random.Random, folder: Path) -> str | None:
    """Returns what went wrong, if anything did."""
    ranks = chance.randint(2, 4)
    victim, delay = chance.randrange(ranks), chance.uniform(0, 0.4)
    lines_awaited = ranks if chance.random() < 0.3 else 2 * ranks
    transport = chance.choice(["shm", "tcp"])
    script = folder / "job.py"
    script.write_text(SCRIPT)

    with subprocess.Popen(
        [PLAIT, "launch", "-n", str(ranks), script],
        cwd=folder,
        env=os.environ | {"PLAIT_TRANSPORT": transport, "TMPDIR": str(folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        assert job.stdout is not None
        started = [job.stdout.readline().split() for _ in range(lines_awaited)]
        pids = {int(rank): int(pid) for rank, pid in started[:ranks]}
        time.sleep(delay)
        shared: set[Path] = set()
        # A job that has failed by itself is shown below, with its report.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            shared = shared_files_of(list(pids.values()))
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

    files = (set(folder.iterdir()) - {script}) | set(filter(Path.exists, shared))
    named = err.startswith(f"plait: rank {victim} was killed by SIGKILL\n")
    clean = not ("wrong value" in out or left or files)
    if named and err.count("plait: ") == 1 and job.returncode == 137 and clean:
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
