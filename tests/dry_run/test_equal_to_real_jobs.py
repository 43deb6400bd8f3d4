"""A dry run's memory, traffic and plans are those of a real job, which can load them."""

import os
import re
import secrets
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dry_run import jobs
from examples.gpt2_jobs import FINETUNE, tiny_flags

JOBS = Path(jobs.__file__)


def plan_the_cases(ranks, machines, folder):
    command = [sys.executable, JOBS, "plan", str(ranks), str(machines), folder]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": str(JOBS.parents[1])}, check=True)


@pytest.mark.parametrize("ranks", [2, 4])
def test_every_rank_of_every_case(launch, tmp_path, ranks):
    plan_the_cases(ranks, 1, tmp_path)
    job = launch(JOBS, ranks, "check", tmp_path)
    traces = dict(re.findall(r"^passed (.+) in (\d+) traces$", job.stdout, re.MULTILINE))
    assert list(traces) == list(jobs.cases(ranks))
    assert job.stdout.count("passed") == ranks * len(traces)
    # Some ranks were derived and not traced, unless the trace asked which rank it was.
    assert (traces["first addends"], traces["own rank"]) == ("2", str(ranks))
    assert traces["tp" if ranks == 2 else "dp tp"] == "1"


def test_two_machines_of_two_ranks(launch, tmp_path):
    """Collectives take other routes there, so ranks receive other amounts."""
    plan_the_cases(4, 2, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    token = {"PLAIT_JOB_TOKEN": secrets.token_hex()}

    def machine(number):
        flags = ("--nnodes", "2", "--node_rank", number, "--master_port", port)
        return launch(JOBS, 2, "check", tmp_path, flags=flags, env=token).stdout

    with ThreadPoolExecutor() as pool:
        outputs = list(pool.map(machine, "01"))
    assert [each.count("passed") for each in outputs] == [2 * len(jobs.cases(4, 2))] * 2


def test_the_fine_tuning_example_as_it_is(plait, launch, tmp_path):
    flags = ("--graph", *tiny_flags(parallel="pp", steps=1))
    planned = plait("plan", "-n", 2, FINETUNE, *flags, "--checkpoint", "saved", "--output", "out")
    assert not (tmp_path / "saved").exists()
    assert "step 1" not in planned.stdout
    real = launch(FINETUNE, 2, *flags, "--checkpoint", "saved", env={"GLOG_v": "1"})
    totals = re.findall(r"on rank (\d), device cpu: total memory (\S+ \S+)", real.stderr)
    assert len(totals) == 2
    for rank, total in totals:
        assert re.search(rf"^  {rank} +{total} ", planned.stdout, re.MULTILINE)

    flags = ("--graph", *tiny_flags(parallel="dp+tp", steps=2), "--checkpoint", "saved")
    assert "resumed from saved after step 1" in plait("plan", "-n", 4, FINETUNE, *flags).stdout
