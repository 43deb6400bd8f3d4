"""However a job ends, no process of it is left."""

import os
import signal
import subprocess

import pytest

from support.jobs import PLAIT, eventually, state_of

# Each rank has a child, and a daemon that has left its session and its parent. Rank 0 and the
# processes that it starts ignore every signal that they can.
STUBBORN = """
    import subprocess
    if rank == 0:
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, signal.SIG_IGN)
    subprocess.Popen(["sleep", "1000"])
    subprocess.run(["sh", "-c", "sleep 1000 &"], start_new_session=True)
    flow.comm.barrier()
    print("ready", os.getppid())
"""
IDLE = STUBBORN + "    time.sleep(1000)"


def start_idle(jobs, *flags):
    job = jobs.launch(2, IDLE, *flags)
    [[parent], _] = job.await_lines("ready", 2)
    assert len(jobs.processes()) == 8  # Two of the launcher, and three of each rank.
    return job, int(parent)


def test_after_an_exception(jobs):
    job = jobs.launch(2, STUBBORN + "    1 / (1 - rank)\n    time.sleep(1000)")
    assert job.status == 1
    assert jobs.processes() == []


def test_after_success(jobs):
    job = jobs.launch(2, STUBBORN)
    assert (job.status, job.err) == (0, "")
    assert jobs.processes() == []


@pytest.mark.parametrize(
    ("number", "line"),
    [
        (signal.SIGINT, "plait: interrupted\n"),
        (signal.SIGTERM, "plait: ending the job on SIGTERM\n"),
        (signal.SIGHUP, "plait: ending the job on SIGHUP\n"),
    ],
)
def test_after_a_signal_which_gets_one_line(jobs, number, line):
    job, _ = start_idle(jobs, "--grace_seconds", 0.5)
    job.signal(number)
    assert (job.status, job.err) == (128 + number, line)
    assert jobs.processes() == []


def test_a_second_ctrl_c_does_not_wait(jobs):
    job, _ = start_idle(jobs, "--grace_seconds", 1000)
    job.signal(signal.SIGINT)
    eventually(lambda: job.err)
    job.signal(signal.SIGINT)
    assert job.status == 130
    assert jobs.processes() == []


def test_ranks_can_still_communicate_in_the_grace_period(jobs):
    source = """
        asked = []
        signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
        print("ready")
        while not asked:
            time.sleep(0.01)
        print("saved", ones(6).sum().item())
    """
    job = jobs.launch(2, source, "--grace_seconds", 1000)
    job.await_lines("ready", 2)
    job.signal(signal.SIGTERM)
    assert job.status == 143
    assert job.out.count("saved 6.0") == 2


def test_an_exception_in_the_grace_period_is_reported(jobs):
    source = """
        signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
        print("ready")
        while True:
            time.sleep(0.1)  # Python misses a signal that comes just as a sleep begins.
    """
    job = jobs.launch(1, source, "--grace_seconds", 1000)
    job.await_lines("ready", 1)
    job.signal(signal.SIGTERM)
    assert job.status == 143
    assert "plait: rank 0 raised ZeroDivisionError" in job.err


@pytest.mark.parametrize("victim", ["launcher", "suspended launcher", "parent of the ranks"])
def test_after_sigkill(jobs, victim):
    job, parent = start_idle(jobs)
    if victim == "suspended launcher":
        job.signal(signal.SIGTSTP)
        eventually(lambda: state_of(parent) == "T")
    os.kill(parent if victim == "parent of the ranks" else job.process.pid, signal.SIGKILL)
    assert job.status in (-signal.SIGKILL, 128 + signal.SIGKILL)
    eventually(lambda: not jobs.processes())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_when_nobody_reads_the_output(jobs, number):
    command = ["launch", "-n", 2, "--grace_seconds", 0.2, "--no_python", "yes"]
    job = jobs.start(PLAIT, *command, stdout=subprocess.PIPE)
    with job.process.stdout as unread:
        assert unread.read(2) == b"y\n"
        job.signal(number)
        assert job.status != 0
        eventually(lambda: not jobs.processes())


def test_when_the_reader_has_had_enough(jobs):
    job = jobs.start(PLAIT, "launch", "-n", 2, "--no_python", "yes", stdout=subprocess.PIPE)
    job.process.stdout.close()
    assert (job.status, job.err) == (128 + signal.SIGPIPE, "")
    assert jobs.processes() == []


def test_a_program_that_knows_nothing_of_plait_gives_its_status(jobs):
    script = "if [ $RANK = 1 ]; then echo my own words >&2; exit 7; fi; sleep 1000"
    job = jobs.start(PLAIT, "launch", "-n", 3, "--no_python", "sh", "-c", script)
    assert job.status == 7
    assert job.err.startswith("my own words\nplait: rank 1 exited with status 7\n")
    assert jobs.processes() == []
