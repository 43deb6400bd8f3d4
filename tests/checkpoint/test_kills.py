"""Saves that are cut short."""

import signal

import pytest

import plait as flow
from checkpoint.states import shards_in
from plait import checkpoint


def test_a_save_killed_at_any_of_over_100_points_leaves_the_old_or_the_new(launch):
    """A forked child dies before the n-th line that it runs in the code that touches files."""
    launch(
        """
        import itertools, os, shutil, signal, sys
        import plait as flow
        from checkpoint.states import shards_in, values
        from plait import checkpoint
        from plait._io import durable
        from plait.checkpoint import _folder

        def state(n):
            return {"x": [flow.full((3000,), float(n + i)) for i in range(6)], "step": n}

        def save_until(point):
            lines = itertools.count()
            def trace(frame, event, _):
                if frame.f_code.co_filename not in (durable.__file__, _folder.__file__):
                    return None
                if event == "line" and next(lines) == point:
                    os.kill(os.getpid(), signal.SIGKILL)
                return trace
            sys.settrace(trace)
            checkpoint.save("saved", state(2))
            os._exit(0)

        steps = []
        for point in itertools.count():
            checkpoint.save("saved", state(1))
            assert len(shards_in("saved")) == 1  # What the last kill left is gone.
            child = os.fork() or save_until(point)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            assert status in (0, -signal.SIGKILL)
            loaded = checkpoint.load("saved", state(0))
            assert values(loaded) == values(state(loaded["step"])), point
            steps.append(loaded["step"])
            if status == 0:
                break
        assert steps == sorted(steps) and {*steps[:-1]} == {1, 2} and steps.count(1) > 100, steps
        """,
        1,
    )


@pytest.mark.parametrize("victim", [0, 1])
def test_c4_a_rank_killed_in_mid_write_leaves_the_old(launch, tmp_path, victim):
    script = f"""
        import resource, signal
        import plait as flow

        x = flow.ones(2048, 2048, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        flow.checkpoint.save("saved", dict(x=x, step=1))
        if flow.env.get_rank() == {victim}:
            # The system kills it when half of its shard is written.
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, 4 << 20))
        flow.checkpoint.save("saved", dict(x=x + 1, step=2))
    """
    assert launch(script, check=False).returncode == 128 + signal.SIGXFSZ
    folder = tmp_path / "saved"
    [cut_off] = folder.glob(f"shard-*-{victim}.safetensors.draft")
    assert cut_off.stat().st_size == 4 << 20
    state = checkpoint.load(folder, {"x": flow.zeros(2048, 2048)})
    assert state["step"] == 1 and (state["x"] == 1).all().item()
    checkpoint.save(folder, {})
    assert len(shards_in(folder)) == 1


def test_exit_waits_for_a_background_save_and_fails_with_it(launch, tmp_path):
    script = """
        import resource, sys
        import plait as flow

        limit = int(sys.argv[1])
        x = flow.ones(1 << 20, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        x.numpy()  # The limit would also refuse the shared memory that a first transfer makes.
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        flow.checkpoint.save("saved", dict(x=x, limit=limit), background=True)
    """
    launch(script, 2, 1 << 30)
    job = launch(script, 2, 1 << 20, check=False)
    assert job.returncode == 1 and "background checkpoint.save failed" in job.stderr
    assert checkpoint.load(tmp_path / "saved", {}) == {"limit": 1 << 30}
