"""How soon each kind of fault is reported, and how soon after that the launcher has exited.

Run it with `.venv/bin/python bench/faults.py`. It fails if either takes more than 2 s.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PLAIT = Path(sys.executable).with_name("plait")
RANKS = 3
HEARTBEAT_SECONDS = 2.0
LIMIT_SECONDS = 2.0

# The monotonic clock is the same in every process of a machine.
SCRIPT = """\
import os, signal, sys, time
import plait as flow
rank = flow.env.get_rank()
def part(size=4, on=(0, 1, 2)):
    return flow.ones(size, placement=flow.placement("cpu", list(on)), sbp=flow.sbp.partial_sum)
def reduce(x):
    x.to_global(sbp=flow.sbp.broadcast)
reduce(part())
if rank == 1:
    print(time.monotonic())
{fault}
reduce(part())
"""

FAULTS = {
    "different shape": "reduce(part(4 + rank))",
    "different scalar": "reduce(part() * rank)",
    "skipped call": "if rank != 1: flow.comm.barrier()",
    "deadlock": "reduce(part(on=(rank, (rank + 1) % 3)))",
    "unreceived send": "if rank == 1: flow.comm.send(flow.ones(4), 0)\nsys.exit()",
    "early exit": "if rank == 1: sys.exit()",
    "exit status 7": "if rank == 1: sys.exit(7)",
    "exception": "if rank == 1: raise ValueError",
    "SIGKILL": "if rank == 1: os.kill(os.getpid(), signal.SIGKILL)",
    "SIGSTOP": "if rank == 1: os.kill(os.getpid(), signal.SIGSTOP)",
}


def measure(script: Path, transport: str) -> tuple[float, float]:
    """Seconds from the fault to the report, and from the report to the launcher's exit."""
    settings = {"PLAIT_TRANSPORT": transport, "PLAIT_HEARTBEAT_SECONDS": str(HEARTBEAT_SECONDS)}
    with subprocess.Popen(
        [PLAIT, "launch", "-n", str(RANKS), script],
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        assert job.stdout is not None and job.stderr is not None
        headline = job.stderr.readline()
        reported = time.monotonic()
        status = job.wait()
        exited = time.monotonic()
        if status == 0 or not headline.startswith("plait: "):
            sys.exit(f"expected a report, but got status {status}:\n{headline}{job.stderr.read()}")
        return reported - float(job.stdout.read()), exited - reported


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="runs on each transport")
    repeats = parser.parse_args().repeats

    print(f"Seconds, the worst of {repeats} runs of {RANKS} ranks on each of shm and tcp.")
    print("The report of SIGSTOP is timed from the heartbeat limit.\n")
    print(f"{'fault':18}{'to the report':>15}{'then to exit':>15}")
    slowest = 0.0
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "fault.py")
        for name, fault in FAULTS.items():
            script.write_text(SCRIPT.format(fault=fault))
            runs = [measure(script, transport) for transport in ["shm", "tcp"] * repeats]
            to_report, to_exit = map(max, zip(*runs, strict=True))
            if name == "SIGSTOP":
                to_report -= HEARTBEAT_SECONDS
            print(f"{name:18}{to_report:15.2f}{to_exit:15.2f}", flush=True)
            slowest = max(slowest, to_report, to_exit)
    if slowest > LIMIT_SECONDS:
        sys.exit(f"over the limit of {LIMIT_SECONDS:g} s")


if __name__ == "__main__":
    main()
