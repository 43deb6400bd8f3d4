"""`plait plan`, as a user calls it."""

import re

import numpy as np
import pytest

import plait as flow

LINEAR = """
    ranks = flow.placement.all("cpu")
    model = flow.shard(nn.Linear(1024, 512), ranks, {"weight": split(1)})
    graph = nn.Graph.trace(model)
    x = flow.randn(8, 1024, placement=ranks, sbp=split(1))
    """


def test_terabytes_on_gpus_that_are_not_there(plait, script):
    job = script("""
        import os, resource, sys
        assert (flow.env.get_world_size(), flow.env.get_node_size()) == (256, 32)
        assert os.environ["WORLD_SIZE"] == "256" and sys.argv[1:] == ["-n", "7"]
        ranks = flow.placement.all("cuda" if flow.cuda.is_available() else "cpu")
        layers = (nn.Linear(2**18, 2**18, bias=False) for _ in range(4))
        model = flow.shard(nn.Sequential(*layers), ranks, {"*": split(0)})
        x = flow.tensor(np.zeros((8, 2**18), np.float32), placement=ranks, sbp=broadcast)
        try:
            nn.Graph.trace(lambda x: model[3](x).sum() + model[0].weight.sum())(x)
        finally:
            assert flow.memory.peak() < 2**20
            print("resident", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2**19)
        print("after the call")
        """)
    output = plait("plan", "-n", 256, "--nnodes", 32, "--cuda", job, "-n", 7).stdout
    assert "resident True" in output and "after the call" not in output
    assert "a plan for 256 ranks on 32 machines, cuda" in output
    assert re.search(rf"^  0-255 .* {2 * 2**36 * 4 // 256:,} ", output, re.MULTILINE)
    assert len(output.splitlines()) < 15


def test_traffic_between_machines_and_a_memory_limit(plait, script):
    job = script("""
        x = flow.randn(4, 2**20, placement=flow.placement.all("cpu"), sbp=split(0))
        nn.Graph.trace(lambda x: x.to_global(sbp=split(1)))(x)
        """)
    fits = plait("plan", "--nproc-per-node", 2, "--nnodes", 2, "--memory", "8MiB", job).stdout
    # Each rank gets 1 MiB from each of the three others, of which two are on the other machine.
    row = ["job.py:3", "all_to_all", "0-3", "1", f"{16 << 20:,}", f"{3 << 20:,}", f"{2 << 20:,}"]
    assert row in [line.split() for line in fits.splitlines()]
    assert "it fits" in fits
    refused = plait("plan", "-n", 4, "--memory", "8MB", job, check=False)
    assert refused.returncode == 1 and "does not fit on ranks 0-3" in refused.stderr


def test_what_scripts_do_before_their_graph(plait, script, tmp_path):
    weights = {"weight": flow.ones(512, 1024), "bias": flow.ones(512, dtype=flow.bfloat16)}
    flow.save(weights, tmp_path / "weights")
    before = (tmp_path / "weights").read_bytes()
    job = script(
        LINEAR
        + """
    from plait import checkpoint, safetensors
    from plait.utils import global_view

    assert flow.linspace(0, 1, 3).tolist() == [0, 0.5, 1]
    assert sorted(flow.randperm(1000).tolist()) == list(range(1000))
    model.load_state_dict(flow.load("weights"))
    assert model.bias.sum().item() == 512
    model.load_state_dict(flow.load("weights", global_src_rank=2))
    safetensors.open_file("weights")["weight"].load_into(model.weight)
    nn.init.orthogonal_(model.weight)
    optimizer = flow.optim.AdamW(model.parameters())
    model(x).sum().backward()
    optimizer.step()
    flow.save(model.state_dict(), "weights", global_dst_rank=0)
    safetensors.save_file(model.state_dict(), "weights")
    checkpoint.save("saved", {"model": model}, background=True).wait()
    flow.comm.barrier()
    flow.comm.all_reduce(flow.ones(3))
    global_view.to_global({"a": flow.ones(2)}, flow.placement("cpu", [0, 1]), broadcast)
    print(x)
    flow.cuda.set_device(0), flow.cuda.synchronize(), flow.cuda.reset_peak_memory_stats()
    local = nn.parallel.DistributedDataParallel(nn.Linear(4, 4).to("cuda"))
    local(flow.ones(2, 4, device="cuda")).sum().backward()
    x = flow.from_numpy(np.ones((2, 1024), np.float32)).to_global(ranks, split(0))
    assert x.shape == (8, 1024)
    while True:
        try:
            graph(x)
        except BaseException:
            print("caught")
    """
    )
    result = plait("plan", "-n", 4, job)
    assert "tensor(..., size=(8, 1024)" in result.stdout
    assert result.stdout.count("caught") == result.stdout.count("Memory of each rank") == 1
    assert result.stderr.count("a dry run does not save") == 3
    assert (tmp_path / "weights").read_bytes() == before and not (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    ("ending", "messages"),
    [
        ("model(x).sum().item()", ["job.py:6 reads a float32", "no values", "failed before"]),
        ("y = flow.ones(2); flow.comm.all_reduce(y); np.asarray(y)", ["job.py:6 reads a"]),
        ("flow.comm.recv(1)", ["recv, at job.py:6, needs a shape from another rank"]),
        ("nn.Graph.trace(lambda x: x * flow.env.get_rank())(x)", ["compile different graphs"]),
        ("model(x)", ["job.py ended without calling a graph"]),
        ("raise SystemExit('no data')", ["no data", "exited with an error before"]),
        ("graph(x[:, :3])", ['job.py", line 6', "trace for rank 0", "failed in its first graph"]),
        (
            "y = x * 2; nn.Graph.trace(lambda: y + 1)()",
            ["job.py:6", "put it in one of the graph's modules"],
        ),
    ],
)
def test_a_script_that_cannot_be_planned(plait, script, tmp_path, ending, messages):
    result = plait("plan", "-n", 2, "-o", "plan", script(LINEAR + ending), check=False)
    assert result.returncode == 1 and not (tmp_path / "plan").exists()
    assert all(message in result.stderr for message in messages), result.stderr
    assert "runpy" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-n", 0, "job.py"], "not a number from 1 to 16384"),
        (["-n", 6, "--nnodes", 4, "job.py"], "4 machines cannot share them"),
        (["--memory", "lots", "job.py"], "not a size"),
        (["absent.py"], "absent.py: No such file"),
        (["-o", "job.py", "job.py"], "will not write over job.py"),
        (["-o", "nowhere/plan", "job.py"], "there is no folder"),
    ],
)
def test_bad_options_are_refused_before_the_script_runs(plait, script, arguments, message):
    script("; print('ran')")
    result = plait("plan", *arguments, check=False)
    assert result.returncode != 0 and message in result.stderr and not result.stdout


def test_a_damaged_plan_or_one_for_another_job_is_refused(plait, script, tmp_path):
    job = script("""
        ranks = flow.placement.all("cpu")
        x, y = (flow.ones(4, placement=ranks, sbp=each) for each in (split(0), broadcast))
        nn.Graph.trace(flow.add)(x, y)
        """)
    plait("plan", "-n", 2, "-o", "plan", job)
    saved = flow.load(tmp_path / "plan")
    with pytest.raises(ValueError, match="is for 2 ranks, but this job has 1"):
        flow.nn.Graph().load_runtime_state_dict(saved)
    with pytest.raises(ValueError, match="format version 2"):
        flow.nn.Graph().load_runtime_state_dict(saved | {"job_plan_version": 2})
    with pytest.raises(ValueError, match="malformed"):
        flow.nn.Graph().load_runtime_state_dict(saved | {"groups": [{}]})
    offsets = saved["groups"][0]["offsets"]
    np.testing.assert_array_equal(offsets.numpy(), [[0], [8]])
    offsets.zero_()
    with pytest.raises(ValueError, match="damaged"):
        flow.nn.Graph().load_runtime_state_dict(saved)


@pytest.mark.parametrize("ranks", ["[0, 1, 2, 3]", "[3, 1]", "[[2, 3], [0, 1]]"])
def test_a_loader_gives_batches_of_the_real_shape(plait, script, ranks):
    """The rows do not divide evenly, and rank 0 may not be the first reader, or one at all."""
    job = script(f"""
        from plait.utils.data import DataLoader, TensorDataset
        ranks = flow.placement("cpu", {ranks})
        rows = TensorDataset(flow.ones(20, 3), flow.arange(20))
        x, y = next(iter(DataLoader(rows, 7, placement=ranks)))
        assert (x.shape, y.shape, y.dtype, x.sbp[0]) == ((7, 3), (7,), flow.int64, split(0))
        nn.Graph.trace(lambda x: x.sum(0).relu())(x)
        """)
    assert re.search(r"job.py:7 +all_reduce", plait("plan", "-n", 4, job).stdout)


def test_a_large_shuffled_dataset_with_workers(plait, script):
    job = script("""
        from plait.utils import data
        class Images(data.Dataset):
            def __len__(self):
                return 300_000
            def __getitem__(self, index):
                return flow.randn(3, 512, 512)
        images, _ = data.random_split(Images(), [0.9, 0.1])
        for sampler in (
            data.RandomSampler(images),
            data.RandomSampler(images, replacement=True),
            data.WeightedRandomSampler(np.ones(len(images)), len(images)),
        ):
            loader = data.DataLoader(
                images, 7, sampler=sampler, num_workers=1, placement=flow.placement.all("cuda")
            )
            x = next(iter(loader))
        nn.Graph.trace(flow.relu)(x)
        """)
    rows = re.findall(r"^  (0|1) .* ([\d,]+) +0 +0$", plait("plan", "-n", 2, job).stdout, re.M)
    # An input and an output, of 4 and of 3 images.
    assert rows == [("0", f"{2 * 4 * 3 << 20:,}"), ("1", f"{2 * 3 * 3 << 20:,}")]


def test_traffic_is_put_down_to_the_script_and_never_to_a_library(plait, script, tmp_path):
    (tmp_path / "colorsys.py").write_text("def gather(x, sbp):\n    return x.to_global(sbp=sbp)\n")
    job = script("""
        import colorsys, contextlib, functools
        x = flow.randn(4, 8, placement=flow.placement.all("cpu"), sbp=split(0))
        gather = functools.partial(flow.to_global, sbp=broadcast)
        def build(x):
            with contextlib.ExitStack() as stack:
                stack.callback(gather, x)
            functools.singledispatch(gather)(x)
            return colorsys.gather(x, broadcast)
        nn.Graph.trace(build)(x)
        """)
    lines = re.findall(r"(\S+:\d+) +all_gather", plait("plan", "-n", 2, job).stdout)
    # The last is a module of the user's, with the name of one of Python's.
    assert sorted(lines) == ["colorsys.py:2", "job.py:6", "job.py:8"]
