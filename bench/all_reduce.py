"""Times an all-reduce over loopback TCP under plait, Open MPI and Gloo, and prints the ratios."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NAMES = {"plait": "plait", "mpi": "Open MPI", "gloo": "Gloo"}
SETTINGS = {"OMP_NUM_THREADS": "1", "PLAIT_TRANSPORT": "tcp", "GLOO_SOCKET_IFNAME": "lo"}


def launcher(side: str, ranks: int) -> list[str]:
    if side == "plait":
        return [str(ROOT / ".venv/bin/plait"), "launch", "-n", str(ranks)]
    if side == "gloo":
        flags = f"--standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
        return [str(ROOT / ".peers/bin/torchrun"), *flags.split()]
    flags = (
        f"--allow-run-as-root --oversubscribe -n {ranks} --mca pml ob1 --mca btl self,tcp "
        "--mca btl_tcp_if_include lo --mca oob_tcp_if_include lo"
    )
    mpirun = shutil.which("mpirun.openmpi") or "mpirun"
    return [mpirun, *flags.split(), str(ROOT / ".venv/bin/python")]


def measure(side: str, ranks: int, mebibytes: int) -> dict[str, float]:
    script = ROOT / "bench/peers/all_reduce.py"
    command = [*launcher(side, ranks), str(script), side, str(mebibytes)]
    if shutil.which(command[0]) is None:
        sys.exit(f"There is no {command[0]}; run `make peers` first.")
    job = subprocess.run(command, env=os.environ | SETTINGS, capture_output=True, text=True)
    if job.returncode:
        sys.exit(f"{job.stdout}{job.stderr}\nThis failed: {' '.join(command)}")
    figures: dict[str, float] = json.loads(job.stdout.splitlines()[-1])
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="(default: 2)")
    parser.add_argument("--mebibytes", type=int, default=64, help="(default: 64)")
    parser.add_argument("--repeats", type=int, default=5, help="jobs a side (default: 5)")
    parser.add_argument("--peers", nargs="*", choices=["mpi", "gloo"], default=["mpi", "gloo"])
    args = parser.parse_args()
    if min(args.ranks, args.mebibytes, args.repeats) < 1:
        parser.error("--ranks, --mebibytes and --repeats must be at least 1")

    sides = ["plait", *args.peers]
    # They take turns, so a drift hits all of them.
    runs = [
        {side: measure(side, args.ranks, args.mebibytes) for side in sides}
        for _ in range(args.repeats)
    ]

    def median(side: str, figure: str) -> float:
        return statistics.median(run[side][figure] for run in runs)

    print(
        f"All-reduce of {args.mebibytes} MiB over TCP on {args.ranks} ranks, median of "
        f"{args.repeats}. Above 1, plait is ahead.\n"
    )
    print("| runtime  |       ms | CPU ms a rank | time / plait's |")
    print("| -------- | -------: | ------------: | -------------: |")
    for side in sides:
        elapsed, busy = median(side, "elapsed"), median(side, "busy")
        ratio = elapsed / median("plait", "elapsed")
        print(f"| {NAMES[side]:<8} | {elapsed:>8.1f} | {busy:>13.1f} | {ratio:>14.2f} |")


if __name__ == "__main__":
    main()
