"""A background save, when the job ends before the script has waited for it."""

import signal

import pytest

from plait import checkpoint
from support.jobs import eventually

# Rank 1 writes its shard only when the test lets it.
HELD_SAVE = """
    from plait._io import durable

    def held(*args, write=durable.write_atomically):
        while not os.path.exists("go"):
            time.sleep(0.01)
        write(*args)

    if rank == 1:
        durable.write_atomically = held
    x = ones(4)
    x.numpy()
    flow.checkpoint.save("saved", dict(x=x, step=7), background=True)
    print("saving", flush=True)
"""
LOST = "saved was not completed"


def start(jobs, ending):
    job = jobs.launch(2, f"{HELD_SAVE}    {ending}\n")
    job.await_lines("saving", 2)
    return job


@pytest.mark.parametrize(
    ("ending", "status", "report"),
    [
        ("flow.distributed.abort('enough', 0)", 0, "enough"),
        ("{}['label'] if rank == 0 else x.numpy()", 1, "rank 0 raised KeyError"),
        ("(x * rank).numpy()", 1, "ranks disagree"),
    ],
    ids=["abort", "exception", "disagreement"],
)
def test_the_job_waits_for_it(jobs, ending, status, report):
    job = start(jobs, ending)
    eventually(lambda: "waits for its background save" in job.err or job.process.poll() is not None)
    (jobs.folder / "go").touch()
    assert job.status == status
    assert report in job.out + job.err and LOST not in job.err
    assert checkpoint.load(jobs.folder / "saved", {}) == {"step": 7}


def test_a_request_to_stop_waits_for_it(jobs):
    job = start(jobs, "time.sleep(600)")
    eventually(lambda: list(jobs.folder.glob("saved/shard-*-0.safetensors")))
    job.signal(signal.SIGTERM)
    eventually(lambda: "SIGTERM" in job.err)
    (jobs.folder / "go").touch()
    assert job.status == 128 + signal.SIGTERM and LOST not in job.err
    assert checkpoint.load(jobs.folder / "saved", {}) == {"step": 7}


@pytest.mark.parametrize(
    "ending",
    [
        "flow.comm.barrier(); os.kill(os.getpid(), signal.SIGKILL) if rank else None",
        "flow.comm.barrier(); time.sleep(0.5); os._exit(0)",
    ],
    ids=["kill", "silent exit"],
)
def test_one_that_is_cut_short_is_reported(jobs, ending):
    job = start(jobs, ending)
    assert job.status != 0 and LOST in job.err
    assert not checkpoint.exists(jobs.folder / "saved")


def test_a_failed_write_makes_an_abort_a_failure(jobs):
    job = jobs.launch(
        2,
        """
        import resource
        x = ones(1 << 18)
        x.numpy()
        if rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        flow.checkpoint.save("saved", dict(x=x), background=True)
        flow.distributed.abort("enough", 0)
        """,
    )
    assert job.status == 1
    assert "enough" in job.err and LOST in job.err and "File too large" in job.err
