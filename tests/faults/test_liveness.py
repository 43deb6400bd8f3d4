"""A launched job in which a rank ends, fails, stops or is slow."""

import re
import signal
import sys

import pytest

from support.jobs import PLAIT, eventually, free_port


def after_one_step(fault):
    """Rank 1 commits `fault`, and the others go on to wait for it."""
    return f"""
        x = ones(1024, sbp=P)
        x.to_global(sbp=B)  # first
        if rank == 1:
            {fault}  # fault
        x.to_global(sbp=B)  # second
        print("reached")
    """


def test_a_rank_that_runs_out_of_batches_fails_the_job(on_each_transport, report_of):
    jobs = on_each_transport
    source = """
        for batch in range(4 - rank):
            flow.comm.all_reduce(flow.ones(2, 4))  # step
    """
    report = report_of(jobs, jobs.launch(2, source))
    assert report.startswith("plait: rank 1 has finished, but rank 0 still waits for it\n")
    assert re.search(rf"rank 0 +{jobs.line('step')} +all_reduce +float32 \(2, 4\)", report)


@pytest.mark.parametrize("leave", ["sys.exit(0)", "os._exit(0)"])
def test_an_early_exit_with_status_0(on_each_transport, report_of, leave):
    jobs = on_each_transport
    report = report_of(jobs, jobs.launch(3, after_one_step(leave)))
    assert report.startswith("plait: rank 1 has finished")
    assert jobs.line("second") in report


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ("sys.exit(7)", 7, "exited with status 7"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "was killed by SIGKILL"),
    ],
)
def test_the_first_failure_gives_the_status(on_each_transport, report_of, fault, status, cause):
    jobs = on_each_transport
    report = report_of(jobs, jobs.launch(3, after_one_step(fault)), status)
    assert report.startswith(f"plait: rank 1 {cause}\n")
    assert re.search(r"\n  ranks? 0", report)


def test_a_failure_ends_ranks_that_are_not_waiting(jobs, report_of):
    source = "flow.comm.barrier()\nsys.exit(7) if rank == 1 else time.sleep(1000)"
    assert "rank 1 exited with status 7" in report_of(jobs, jobs.launch(2, source), 7)


def test_an_exception(on_each_transport, report_of):
    jobs = on_each_transport
    report = report_of(jobs, jobs.launch(3, after_one_step("raise KeyError('lost')")))
    assert report.startswith("plait: rank 1 raised KeyError: 'lost'\n")
    assert f"line {jobs.line('fault').split(':')[1]}, in <module>" in report
    assert "PeerError" not in report


def test_the_same_exception_on_every_rank_is_shown_once(jobs, report_of):
    report = report_of(jobs, jobs.launch(4, "1 / 0"))
    assert report.count("in <module>") == 1
    assert report.endswith("ZeroDivisionError: division by zero\n")


def test_a_long_traceback_and_a_long_message_fit_the_report(jobs, report_of):
    source = """
        def even(n): odd(n - 1)
        def odd(n):
            if n < 0:
                raise ValueError("bad \\udcff byte" + "x" * 10_000_000)
            even(n - 1)
        even(200)
    """
    report = report_of(jobs, jobs.launch(2, source))
    assert "ValueError: bad \\udcff byte" in report.splitlines()[0]
    assert "more lines" in report


def test_a_stopped_rank(on_each_transport, report_of):
    jobs = on_each_transport
    source = after_one_step("os.kill(os.getpid(), signal.SIGSTOP)")
    report = report_of(jobs, jobs.launch(3, source, env={"PLAIT_HEARTBEAT_SECONDS": "2"}))
    assert report.startswith("plait: rank 1 was lost: it has been stopped for 2 s")
    assert re.search(rf"ranks 0, 2 +{jobs.line('second')} .* for rank 1\n", report)


def test_a_killed_launcher_takes_waiting_ranks_with_it(on_each_transport):
    jobs = on_each_transport
    job = jobs.launch(2, after_one_step("print('ready'); time.sleep(1000)"))
    job.await_lines("ready", 1)
    job.signal(signal.SIGKILL)
    assert job.status == -signal.SIGKILL
    eventually(lambda: not jobs.processes())
    assert "reached" not in job.out


def test_a_slow_rank_is_named_with_its_line_and_the_job_goes_on(jobs):
    source = after_one_step("while not os.path.exists('go'): time.sleep(0.01)")
    job = jobs.launch(2, source, env={"PLAIT_WARNING_SECONDS": "0.5"})
    eventually(lambda: len(re.findall(rf"rank 1 +{jobs.line('fault')} +running", job.err)) >= 2)
    (jobs.folder / "go").touch()
    assert job.status == 0
    assert job.out == "reached\n" * 2
    assert re.match(r"plait: warning: rank 0 has waited \d+ s for rank 1\n", job.err)


def test_a_rank_that_holds_the_gil_is_placed_by_its_last_op(jobs, report_of):
    source = after_one_step("import ctypes; ctypes.PyDLL(None).sleep(1000)")
    report = report_of(jobs, jobs.launch(2, source, env={"PLAIT_TIMEOUT_SECONDS": "3"}))
    assert re.search(rf"rank 1 +after {jobs.line('first')} +running", report)


def test_a_wait_ends_at_the_timeout(jobs, report_of):
    job = jobs.launch(2, after_one_step("time.sleep(1000)"), env={"PLAIT_TIMEOUT_SECONDS": "3"})
    report = report_of(jobs, job)
    assert re.match(r"plait: rank 0 has waited \d+ s for rank 1, .*PLAIT_TIMEOUT_SECONDS", report)
    assert re.search(rf"rank 1 +{jobs.line('fault')} +running", report)


def test_status_shows_who_waits_for_whom(jobs):
    port = free_port()
    source = "        print('pid', rank, os.getpid())" + after_one_step("time.sleep(1000)")
    job = jobs.launch(2, source, "--master_port", port)
    pids = dict(job.await_lines("pid", 2))
    waiting = rf"\n0 .* {pids['0']} +{jobs.line('second')} +waiting in an all_reduce for rank 1"
    running = rf"\n1 .* {pids['1']} +{jobs.line('fault')} +running"

    def shows_both():
        status = jobs.start(PLAIT, "status", "--master_port", port)
        assert status.status == 0, status.err
        return re.search(waiting, status.out) and re.search(running, status.out)

    eventually(shows_both)


@pytest.mark.parametrize("callers", ["True", "rank == 1"])
@pytest.mark.parametrize("status", [0, 2])
def test_an_abort_is_shown_once_and_nothing_else_is(jobs, callers, status):
    source = f"""
        if {callers}:
            flow.distributed.abort("first line\\nsecond line\\n", {status})
        try:
            flow.comm.barrier()
        except Exception:
            pass
        print("reached")
    """
    job = jobs.launch(3, source)
    assert job.status == status
    message = "first line\nsecond line\n"
    assert (job.out, job.err) == (("", message) if status else (message, ""))


def test_an_abort_in_a_job_of_one_rank(jobs):
    launched = jobs.launch(1, "flow.distributed.abort('no such file')")
    plain = jobs.start(sys.executable, "train.py")
    for job in launched, plain:
        assert (job.status, job.out, job.err) == (1, "", "no such file\n")


def test_an_early_exit_of_a_rank_whose_child_goes_on(jobs, report_of):
    source = """
        import multiprocessing
        multiprocessing.Process(target=time.sleep, args=(1000,)).start()
        if rank == 1:
            sys.exit()
        flow.comm.barrier()
    """
    assert report_of(jobs, jobs.launch(2, source)).startswith("plait: rank 1 has finished, but")


def test_a_thread_that_keeps_its_rank_from_exiting_is_named(jobs, report_of):
    source = """
        import threading
        def prefetch():
            time.sleep(1000)  # thread
        if rank == 1:
            threading.Thread(target=prefetch).start()
            sys.exit()
        flow.comm.barrier()
    """
    report = report_of(jobs, jobs.launch(2, source, env={"PLAIT_TIMEOUT_SECONDS": "3"}))
    assert re.search(rf"rank 1 +{jobs.line('thread')} +running", report)


def test_a_rank_that_is_stopped_after_it_has_left(jobs, report_of):
    source = """
        import atexit, os, signal
        if os.environ["RANK"] == "1":
            atexit.register(os.kill, os.getpid(), signal.SIGSTOP)
        import plait
    """
    job = jobs.launch(2, source, prelude="", env={"PLAIT_HEARTBEAT_SECONDS": "2"})
    assert report_of(jobs, job).startswith("plait: rank 1 was lost: it has been stopped")
