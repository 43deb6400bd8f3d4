"""What only the doubles can show: waits, launches, NCCL's calls, and missing or lost parts."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import plait as flow
from plait.nn.parallel import DistributedDataParallel
from plait.sbp import broadcast, partial_sum, split
from support import gpu
from support.graph_training import batches
from support.jobs import PRELUDE, Jobs
from support.on_ranks import as_test, scenario
from support.spread import spread

pytestmark = gpu.needs_double
CALLS = "ncclAllReduce", "ncclAllGather", "ncclReduceScatter", "ncclBroadcast", "ncclSend"


def assert_never_waits(step):
    """Once warm, `step` returns while the GPU stands still. The alarm guards against a hang."""
    for _ in range(2):
        step()
    flow.cuda.synchronize()
    signal.alarm(120)
    with gpu.held(), gpu.counting("synchronization", "malloc", "launch") as counts:
        loss = step()
    signal.alarm(0)
    assert counts.pop("launch") > 0
    assert counts == {"synchronization": 0, "malloc": 0}
    assert np.isfinite(loss.item())


@scenario(2)
def no_training_step_waits_for_the_gpu():
    training, batch = gpu.on_cuda("support/graph_training.py"), batches()[0, :2]
    for options in (("zero2",), ("tp",), ("pp",)):
        graph, layout = training.configured(options)
        assert_never_waits(lambda: graph(flow.tensor(batch, **layout)))  # noqa: B023

    def eager_step():
        optimizer.zero_grad()
        loss = model(flow.tensor(batch, **layout))
        loss.backward()
        optimizer.clip_grad()
        optimizer.step()
        return loss

    for mesh in ([[[0], [1]]], [[[0]], [[1]]]):
        model, optimizer, _ = training.start()
        layout = training.lay_out(model, np.array(mesh), ())
        assert_never_waits(eager_step)
    model, optimizer, _ = training.start()
    model, layout = DistributedDataParallel(model.cuda()), {"device": "cuda"}
    assert_never_waits(eager_step)


@scenario(2)
def replay_and_overlap_change_no_bit():
    training = gpu.on_cuda("support/graph_training.py")

    def run(**switches):
        graph, layout = training.configured(("zero3",))
        flow.manual_seed(1)
        losses = []
        with mock.patch.dict(os.environ, switches):
            for batch in batches(4):
                with gpu.counting("launch", "graph launch") as counts:
                    losses.append(graph(flow.tensor(batch[:2], **layout)).item())
        return losses, counts

    plain, plain_counts = run(PLAIT_CUDA_GRAPHS="0", PLAIT_CUDA_OVERLAP="0")
    replayed, counts = run()
    assert replayed == plain
    assert plain_counts["graph launch"] == 0 < counts["graph launch"]
    assert counts["launch"] < plain_counts["launch"]


@scenario(2)
def a_model_without_transfers_is_nearly_one_launch():
    model = flow.nn.Sequential(*(flow.nn.Tanh() for _ in range(30)))
    graph = flow.nn.Graph.trace(lambda x: model(x))
    for value in (1.0, 2.0, 3.0):
        x = flow.tensor([value], device="cuda")
        with gpu.counting("launch", "graph launch") as counts:
            y = graph(x)
        assert y.item() == pytest.approx(model(x.cpu()).item(), rel=1e-5)
    # The first kernel reads the input and the last writes the output.
    assert counts == {"launch": 3, "graph launch": 1}


@scenario(2)
def a_replay_spares_the_copy_that_another_thread_waits_for():
    graph = flow.nn.Graph.trace(lambda x: (x + 1).expand(1500, 1500).T.sum(0).tanh().neg() + 1)
    x = flow.ones(1500, device="cuda")
    # It is packed in scratch memory, and comes over in two pages.
    values = np.arange(2 * 1_100_000, dtype=np.int32).reshape(2, -1)
    strided = flow.tensor(values, device="cuda").T
    for _ in range(3):
        graph(x).tolist()
    before = gpu.count("launch")
    with ThreadPoolExecutor(1) as pool, gpu.held():
        copied = pool.submit(strided.numpy)
        while gpu.count("launch") < before + 2:
            time.sleep(0.001)
        graph(x)
    assert_array_equal(copied.result(), values.T)


@scenario(2)
def even_moves_are_collectives_on_one_communicator():
    line, first = flow.placement.all("cuda"), flow.placement("cuda", [0])
    sends = {"ncclSend": 1}
    spread(np.zeros(2), line, partial_sum).numpy()
    for shape, dtype, source, before, after, expected in [
        ((3, 5), "float32", line, partial_sum, broadcast, {"ncclAllReduce": 1}),
        ((4, 5), "int16", line, split(0), broadcast, {"ncclAllGather": 1}),
        ((3, 4), "float32", line, split(1), broadcast, {"ncclAllGather": 1}),
        ((3, 4), "float64", line, partial_sum, split(1), {"ncclReduceScatter": 1}),
        ((3, 4), "bool", first, broadcast, broadcast, {"ncclBroadcast": 1}),
        ((3, 5), "float32", line, split(0), broadcast, sends),
        ((4, 4), "int16", line, partial_sum, broadcast, sends),
        ((4, 4), "float32", line, split(0), split(1), sends),
    ]:
        whole = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
        x = spread(whole, source, before)
        with gpu.counting(*CALLS) as counts:
            moved = x.to_global(line, after)
        assert {name: count for name, count in counts.items() if count} == expected
        assert_array_equal(moved.numpy(), whole)
    assert (gpu.count("ncclCommInitRankConfig"), gpu.count("broken rule")) == (1, 0)


# The two ranks share one GPU, which NCCL refuses unless plait prepares for it.
test_scenario = as_test(__file__, gpu.ON_DOUBLE | {"PLAIT_DOUBLE_GPUS": "1"})


def python(source, **env):
    command = [sys.executable, "-c", f"import plait as flow\n{source}"]
    return subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"CUDA_VISIBLE_DEVICES": ""}, "no NVIDIA driver|finds no GPU"),  # The real plug-in.
        ({"PLAIT_CUDA_PLUGIN": "missing.so"}, "has no CUDA back end"),
        ({"PLAIT_CUDA_PLUGIN": __file__}, "cannot load the CUDA back end"),
        (gpu.ON_DOUBLE | {"PLAIT_DOUBLE_DRIVER": "0"}, "no NVIDIA driver"),
        (gpu.ON_DOUBLE | {"PLAIT_DOUBLE_DRIVER": "12040"}, "is for CUDA 12.4, but plait needs"),
        (gpu.ON_DOUBLE | {"PLAIT_DOUBLE_GPUS": "0"}, "finds no GPU"),
    ],
)
def test_what_is_missing_is_named_and_the_cpu_still_works(env, words):
    source = f"""
import re
try:
    flow.ones(1, device="cuda")
except RuntimeError as error:
    assert re.search({words!r}, str(error)), error
    print(flow.cuda.is_available(), flow.ones(3).sum().item())"""
    result = python(source, **env)
    assert result.stdout == "False 3.0\n", result.stderr


def test_the_host_cannot_touch_the_doubles_memory():
    source = """
import ctypes, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
ctypes.string_at(flow.empty(4, device="cuda").data_ptr(), 4)"""
    assert python(source, **gpu.ON_DOUBLE).returncode == -signal.SIGSEGV


@pytest.fixture
def jobs(tmp_path):
    with Jobs(tmp_path, PYTHONPATH=str(gpu.TESTS), **gpu.ON_DOUBLE) as started:
        yield started


ON_CUDA = PRELUDE.replace('"cpu"', '"cuda"') + "from support import gpu\n"


def test_a_peer_that_is_killed_inside_a_transfer_aborts_the_communicators(jobs):
    source = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        x = ones(4, sbp=P)
        x.tolist()
        if rank == 1:
            with gpu.held():
                x.to_global(sbp=B)
                os.kill(os.getpid(), signal.SIGKILL)
        try:
            x.to_global(sbp=B).tolist()
        except flow.PeerError:
            print("aborted", gpu.count("ncclCommAbort"), gpu.count("broken rule"))
            raise
    """
    job = jobs.launch(2, source, prelude=ON_CUDA)
    assert job.status == 128 + signal.SIGKILL
    assert "plait: rank 1 was killed by SIGKILL" in job.err
    assert job.out == "aborted 1 0\n"


def test_ranks_that_disagree_are_reported_before_nccl_sees_it(jobs):
    source = """
        x = ones(4, sbp=P) * (rank + 1)  # differs
        x.tolist()
    """
    job = jobs.launch(2, source, prelude=ON_CUDA)
    assert job.status == 1
    assert "plait: ranks disagree at an all_reduce" in job.err
    assert jobs.line("differs") in job.err


def test_sends_that_wait_for_each_other_are_reported(jobs):
    source = """
        x = flow.ones(4, device="cuda")
        flow.comm.all_reduce(x)
        flow.comm.send(x, (rank + 1) % 3, send_meta=False)
    """
    job = jobs.launch(3, source, prelude=ON_CUDA)
    assert job.status == 1
    assert "plait: deadlock" in job.err or "plait: ranks disagree" in job.err
