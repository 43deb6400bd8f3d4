"""Sound programs that look odd must end with status 0 and nothing on stderr."""

import os
import signal
import sys
import time

import pytest

from support.jobs import eventually, state_of

SOUND = {
    "rank 0 alone computes on a broadcast tensor": """
        loss = ones(4).sum().to_global(sbp=B)
        if rank == 0:
            assert "8." in str(loss * 2) and (loss + 1).item() == 5
        assert (ones(6) * loss).sum().item() == 24
    """,
    "each rank has its own data": """
        x = flow.full((2,), float(rank)).to_global(placement=everyone, sbp=S(0))
        assert (x * 2).sum().item() == 12
    """,
    "ranks outside a placement": """
        x = ones(5, on=ranks(0, 1)) * 3
        y = x.to_global(placement=ranks(2), sbp=B) + 1
        assert y.to_global(placement=everyone, sbp=S(0)).sum().item() == 20
    """,
    "errors that all ranks catch": """
        for mistake in lambda: ones(3, 4) @ ones(5, 6), (ones(4) * rank).check_meta_consistency:
            try:
                mistake()
                sys.exit("it was accepted")
            except RuntimeError:
                pass
        assert ones(7).sum().item() == 7
    """,
    "one rank finishes long before the others": """
        x = ones(4, sbp=P, on=ranks(0, 1))
        if rank < 2:
            time.sleep(1.5)
            assert x.to_global(sbp=B).to_local().tolist() == [1] * 4
    """,
    "a sender finishes before its message is taken": """
        if rank == 0:
            flow.comm.send(flow.arange(3), 1)
        if rank == 1:
            time.sleep(1.5)
            assert flow.comm.recv(0).tolist() == [0, 1, 2]
    """,
    "a forked child": """
        assert ones(4).sum().item() == 4
        if (child := os.fork()) == 0:
            assert (flow.ones(3) * 2).sum().item() == 6
            try:
                ones(4).sum().item()
            except RuntimeError as error:
                sys.exit(5 if "local tensors only" in str(error) else 6)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5
        assert ones(5).sum().item() == 5
    """,
    "a subprocess that imports plait and fails": """
        import subprocess
        code = "import plait; print(plait.ones(2).sum().item(), plait.env.get_rank()); 1 / 0"
        child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert child.stdout == f"2.0 {rank}\\n" and child.stderr.startswith("Traceback"), child
        assert ones(5).sum().item() == 5
    """,
    "communication from another thread": """
        import concurrent.futures
        with concurrent.futures.ThreadPoolExecutor() as pool:
            assert pool.submit(lambda: ones(4).sum().item()).result() == 4
        assert ones(5).sum().item() == 5
    """,
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_program_is_left_in_peace(on_each_transport, name):
    job = on_each_transport.launch(3, SOUND[name])
    assert (job.status, job.err) == (0, "")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_workers_of_ranks_started_by_hand(jobs, method):
    source = f"""
        import multiprocessing
        def load(count):
            return flow.ones(count).sum().item()
        if __name__ == "__main__":
            flow.comm.barrier()
            with multiprocessing.get_context("{method}").Pool(1) as pool:
                assert pool.map(load, [2, 3]) == [2, 3]
            assert ones(5).sum().item() == 5
    """
    assert [(rank.status, rank.err) for rank in jobs.by_hand(2, source)] == [(0, "")] * 2


def test_a_pause_of_30_seconds_even_with_the_gil_held(jobs):
    jobs.write("""
        import ctypes
        flow.comm.barrier()
        if rank == 1:
            time.sleep(30)
        if rank == 2:
            ctypes.PyDLL(None).sleep(30)
        assert ones(6).sum().item() == 6
    """)
    launch = [sys.executable, "-m", "plait.distributed.launch", "-n", 3, "train.py"]
    both = [jobs.start(*launch, env={"PLAIT_TRANSPORT": kind}) for kind in ("shm", "tcp")]
    assert [(job.status, job.err) for job in both] == [(0, "")] * 2


def test_8_ranks_on_2_cores(on_each_transport):
    source = """
        for step in range(200):
            size = 1_000_000 if step == 100 else step
            assert (ones(size, sbp=P) * 2).to_global(sbp=B).to_local().sum().item() == 2 * size
    """
    cores = sorted(os.sched_getaffinity(0))[:2]
    job = on_each_transport.launch(8, source, preexec_fn=lambda: os.sched_setaffinity(0, cores))
    assert (job.status, job.err) == (0, "")


def test_a_job_that_is_suspended_for_longer_than_the_heartbeat(jobs):
    source = """
        flow.comm.barrier()
        print("pid", os.getpid())
        while rank == 1 and not os.path.exists("go"):
            time.sleep(0.01)
        flow.comm.barrier()
    """
    job = jobs.launch(2, source, env={"PLAIT_HEARTBEAT_SECONDS": "2"})
    pids = [job.process.pid] + [int(pid) for [pid] in job.await_lines("pid", 2)]
    job.signal(signal.SIGTSTP)
    eventually(lambda: all(state_of(pid) == "T" for pid in pids))
    time.sleep(3)
    (jobs.folder / "go").touch()
    job.signal(signal.SIGCONT)
    assert (job.status, job.err) == (0, "")


def test_a_script_that_runs_alone_has_no_thread_and_no_socket_of_ours(jobs):
    jobs.write(
        """
        import os, numpy
        def resources():
            return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))
        before = resources()
        import plait as flow
        x = flow.ones(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        flow.comm.barrier()
        print(x.sum().item(), resources() == before)
        """,
        prelude="",
    )
    script = jobs.start(sys.executable, "train.py", env={"OMP_NUM_THREADS": "1"})
    assert (script.status, script.out, script.err) == (0, "4.0 True\n", "")
