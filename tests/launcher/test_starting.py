import json
import os
import socket
import sys
from pathlib import Path

import pytest

from support.jobs import PLAIT, free_port

SHOW = """
    import json, os, sys
    print(json.dumps({"argv": sys.argv[1:], "python": sys.executable, **os.environ}))
"""


def shown_by(job):
    assert (job.status, job.err) == (0, "")
    return sorted(map(json.loads, job.out.splitlines()), key=lambda shown: shown["RANK"])


def test_ranks_get_their_variables(jobs):
    port = free_port()
    ranks = shown_by(jobs.launch(2, SHOW, f"--master-port={port}", prelude=""))
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]
    assert [[rank[name] for name in names] for rank in ranks] == [
        ["0", "0", "2", "127.0.0.1", str(port)],
        ["1", "1", "2", "127.0.0.1", str(port)],
    ]
    assert Path(ranks[0]["python"]).parent == Path(sys.executable).parent


def test_ranks_share_the_cores_unless_told_otherwise(jobs):
    core = [min(os.sched_getaffinity(0))]
    pinned = jobs.launch(2, SHOW, prelude="", preexec_fn=lambda: os.sched_setaffinity(0, core))
    assert shown_by(pinned)[0]["OMP_NUM_THREADS"] == "1"
    told = jobs.launch(2, SHOW, prelude="", env={"OMP_NUM_THREADS": "5"})
    assert shown_by(told)[0]["OMP_NUM_THREADS"] == "5"


@pytest.mark.parametrize(
    "command",
    [
        [PLAIT, "launch", "--nproc_per_node", 1, "train.py"],
        [PLAIT, "launch", "--nproc-per-node=1", "--show_ranks", 0, "--", "train.py"],
        [PLAIT, "launch", "-m", "train"],
        [PLAIT, "launch", "--no_python", sys.executable, "train.py"],
        [sys.executable, "-m", "plait.distributed.launch", "--nnodes", 1, "train.py"],
    ],
)
def test_what_follows_the_script_is_its_own(jobs, command):
    jobs.write(SHOW, prelude="")
    arguments = ["--help", "-n", "3", "--master-port", "two words", "", "--", "status"]
    [rank] = shown_by(jobs.start(*command, *arguments))
    assert rank["argv"] == arguments


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["launch"], "no script"),
        (["launch", "-n", 3, "absent.py"], "cannot open absent.py"),
        (["launch", "-n", 3, "--no_python", "./absent"], "cannot run ./absent"),
        (["launch", "-n", 0, "train.py"], "--nproc_per_node"),
        (["launch", "-n", "many", "train.py"], "--nproc_per_node"),
        (["launch", "--bogus", "train.py"], "--bogus"),
        (["launch", "-m", "--no_python", "train"], "ValueError"),
        (["launch", "--nnodes", 2, "--node_rank", 2, "train.py"], "must be below --nnodes"),
        (["launch", "--nnodes", 3, "--node_sizes", "2,1", "train.py"], "but 2 are listed"),
        (["launch", "--interface", "absent0", "train.py"], 'no network interface "absent0"'),
        (["launch", "--show_ranks", 1, "train.py"], "--show_ranks names rank 1"),
        (["launch", "--tee", "--logdir", "train.py/log", "train.py"], "log folder train.py/log"),
        (["lunch"], 'no command "lunch"'),
    ],
)
def test_a_mistake_gets_one_line(jobs, arguments, words):
    jobs.write("print('reached')", prelude="")
    job = jobs.start(PLAIT, *arguments)
    assert job.status != 0
    [line] = job.err.splitlines()
    assert words in line
    assert job.out == ""


def test_a_bad_setting_is_refused_once_for_the_job(jobs):
    job = jobs.launch(3, "", env={"PLAIT_TRANSPORT": "pigeon"})
    assert job.status == 2
    assert job.err == 'plait: PLAIT_TRANSPORT is "pigeon", but must be auto, shm, tcp or mpi\n'


def test_two_jobs_at_once_do_not_mix(jobs):
    jobs.write("""
        open(f"started{sys.argv[1]}", "w").close()
        while not (os.path.exists("started1") and os.path.exists("started2")):
            time.sleep(0.01)
        x = flow.full((1,), float(sys.argv[1]))
        flow.comm.all_reduce(x)
        print(x.item())
    """)
    both = [jobs.start(PLAIT, "launch", "-n", 2, "train.py", value) for value in (1, 2)]
    assert [(job.status, job.out) for job in both] == [(0, "2.0\n2.0\n"), (0, "4.0\n4.0\n")]


def test_a_taken_port_is_refused_by_number(jobs):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as holder:
        port = holder.getsockname()[1]
        job = jobs.launch(2, "print('reached')", "--master_port", port)
        assert (job.status, job.out) == (1, "")
    [line] = job.err.splitlines()
    assert f"port {port} on 127.0.0.1 is already in use" in line


def test_a_rank_may_be_a_shell_script_around_python(jobs):
    jobs.write("print(ones(6).sum().item())")
    wrapper = f"{sys.executable} -c 'import plait' && {sys.executable} train.py; true"
    job = jobs.start(PLAIT, "launch", "-n", 2, "--no_python", "sh", "-c", wrapper)
    assert (job.status, job.out, job.err) == (0, "6.0\n6.0\n", "")


def test_a_job_listens_on_loopback_only(jobs):
    source = "flow.comm.barrier(); print('ready'); time.sleep(1000)"
    jobs.launch(2, source, env={"PLAIT_TRANSPORT": "tcp"}).await_lines("ready", 2)
    held = {
        os.readlink(link) for pid in jobs.processes() for link in Path(f"/proc/{pid}/fd").iterdir()
    }
    tables = Path("/proc/net").glob("tcp*")
    rows = [row.split() for table in tables for row in table.read_text().splitlines()[1:]]
    listening = [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in held]
    assert len(listening) == 3
    assert all(address.split(":")[0].endswith("0100007F") for address in listening)


def test_glog_speaks_only_when_asked(jobs):
    job = jobs.launch(2, "flow.comm.barrier()", env={"GLOG_v": "1"})
    assert job.status == 0
    assert "rank 1 has joined" in job.err
    assert "rank 0 connects to rank 1 by shm" in job.err


def test_status_of_a_job_that_has_ended(jobs):
    port = free_port()
    assert jobs.launch(1, "", "--master_port", port, prelude="").status == 0
    status = jobs.start(PLAIT, "status", "--master_port", port)
    assert (status.status, status.err) == (
        1,
        f"plait: no job answers at port {port} on 127.0.0.1\n",
    )
