"""Checkpoints and single files in a job of 4 ranks."""

import contextlib
import errno
import os
import resource
import threading
import time
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy as reference

import plait as flow
from checkpoint.states import B, P, S, flip, on, shards_in, shared_folder, values
from plait import checkpoint
from plait._io import durable
from plait.checkpoint import CheckpointError
from plait.safetensors._checksums import CHUNK_BYTES
from support.on_ranks import as_test, scenario

ALL, MESH = [0, 1, 2, 3], [[0, 1], [2, 3]]
LAYOUTS = [on(ALL, each) for each in (B, P, S(0), S(1))] + [
    on([3, 1], S(1)),
    on(MESH, (S(0), S(0))),
    on(MESH, (S(1), S(0))),
    on(MESH, (B, S(1))),
    on(MESH, (P, S(0))),
]


@scenario(4)
def every_layout_loads_into_every_other_and_is_stored_once():
    whole = np.arange(21).reshape(3, 7)
    for dtype in (flow.float32, flow.bfloat16):
        tensors = [flow.tensor(whole, dtype=dtype, **each) for each in LAYOUTS]
        with shared_folder() as folder:
            checkpoint.save(folder, {"x": tensors, "y": flow.tensor(2.5, **on([2], B))})
            files = [flow.safetensors.open_file(each) for each in shards_in(folder)]
            stored = sum(each.array().size for file in files for each in file.values())
            assert stored == 21 * len(LAYOUTS) + 1
            for layout in [*LAYOUTS, {}]:
                state = {"x": [flow.zeros(3, 7, **layout) for _ in LAYOUTS]}
                checkpoint.load(folder, state | {"y": (y := flow.zeros((), **on([1], B)))})
                assert [each.tolist() for each in state["x"]] == [whole.tolist()] * len(LAYOUTS)
                assert y.item() == 2.5


@scenario(4)
def a_boxed_view_and_a_partial_sum_of_16_bits_can_be_filled():
    base = flow.zeros(4, 2, **on(ALL, S(0)))
    left, right = (flow.ones(2, 2, dtype=flow.bfloat16, **on(ALL, S(axis))) for axis in (1, 0))
    with shared_folder() as folder:
        checkpoint.save(folder, {"x": flow.tensor([[1.0, 2], [3, 4]])})
        for target in (base[1:3], left @ right):
            assert checkpoint.load(folder, {"x": target})["x"].tolist() == [[1, 2], [3, 4]]
    assert base.tolist() == [[0, 0], [1, 2], [3, 4], [0, 0]]


@scenario(4)
def a_rank_writes_its_own_region_and_no_tensor_is_sent():
    x = flow.randn(4, 100_000, **on(ALL, S(0)))
    y = flow.zeros(4, 100_000, **on(ALL, S(1)))
    with shared_folder() as folder, flow.comm.trace() as trace:
        checkpoint.save(folder, {"x": x})
        checkpoint.load(folder, {"x": y})
        own = reference.load_file(shards_in(folder)[flow.env.get_rank()])
    assert sum(event.received for event in trace.events) < 5000
    assert np.array_equal(own["x"], x.to_local().numpy())
    assert np.array_equal(x.numpy(), y.numpy())


@scenario(4)
def a_rank_checks_only_what_it_needs_and_all_hear_of_damage():
    with shared_folder() as folder:
        checkpoint.save(folder, {"x": flow.ones(4, CHUNK_BYTES // 4, **on([0], B))})
        x = flow.zeros(4, CHUNK_BYTES // 4, **on(ALL, S(0)))
        with mock.patch.object(flow._C, "checksum", wraps=flow._C.checksum) as checksum:
            checkpoint.load(folder, {"x": x})
        assert checksum.call_count == 1
        shard = shards_in(folder)[0]
        if flow.env.get_rank() == 0:
            flip(shard, -1)  # Only the last rank reads it.
        with pytest.raises(CheckpointError, match=f"{shard.name}: 'x' is damaged"):
            checkpoint.load(folder, {"x": x.zero_()})
        assert x.sum().item() == 0


@scenario(4)
def c2_each_rank_gets_its_own_local_state_back():
    rank = flow.env.get_rank()
    flow.manual_seed(rank)
    generator = flow.Generator().manual_seed(10 + rank)

    def draws(generator):
        return flow.rand(2).tolist(), flow.rand(2, generator=generator).tolist()

    state = {"x": flow.full((4,), rank), "same": flow.ones(4), "cursor": 7 * rank}
    with shared_folder() as folder:
        checkpoint.save(folder, state | {"generator": generator})
        expected = draws(generator)
        fresh = {"x": flow.full((4,), -1), "same": flow.zeros(4), "generator": flow.Generator()}
        checkpoint.load(folder, fresh)
        assert draws(fresh.pop("generator")) == expected
        assert values(fresh) == values(state)
        names = [name for each in shards_in(folder) for name in reference.load_file(each)]
        assert sorted(names) == ["same", *(f"x@rank{each}" for each in ALL)]
        with pytest.raises(CheckpointError, match="'x' differed between the ranks"):
            checkpoint.load(folder, {"x": flow.zeros(4, **on(ALL, B))})


@scenario(4)
def what_one_rank_gets_wrong_is_raised_on_all():
    is_odd_one = flow.env.get_rank() == 2
    x = flow.ones(4, **on(ALL, S(0)))
    with shared_folder() as folder:
        with pytest.raises(TypeError, match="the set at 'x'"):
            checkpoint.save(folder, {"x": set() if is_odd_one else 1})
        with pytest.raises(CheckpointError, match="missing on rank 2"):
            checkpoint.save(folder, {} if is_odd_one else {"x": x})
        with pytest.raises(CheckpointError, match="one folder"):
            checkpoint.save(folder / str(is_odd_one), {"x": x})
        assert not any(folder.iterdir())


@scenario(4)
def a_folder_that_one_rank_does_not_share_is_refused_at_the_call():
    is_odd_one = flow.env.get_rank() == 2
    with shared_folder() as folder:
        (folder / "other machine").mkdir(exist_ok=True)
        with contextlib.chdir(folder / "other machine" if is_odd_one else folder):
            for background in False, True:
                with pytest.raises(CheckpointError, match=r"rank 2 on .* all machines share"):
                    checkpoint.save("run", {"step": 1}, background=background)
                os.makedirs("run", exist_ok=True)


@scenario(4)
def a_write_that_fails_on_one_rank_raises_on_all_and_keeps_the_old():
    state = {"x": flow.ones(4, 100_000, **on(ALL, S(0))), "step": 2}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with shared_folder() as folder:
        checkpoint.save(folder, {"step": 1})
        old = shards_in(folder)
        if flow.env.get_rank() == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        for meet_failure in (
            lambda: checkpoint.save(folder, state),
            lambda: checkpoint.save(folder, state, background=True).wait(),
            lambda: [checkpoint.save(folder, each, background=True) for each in (state, {})],
        ):
            with pytest.raises(OSError, match=r"-2\.safetensors") as raised:
                meet_failure()
            assert raised.value.errno == errno.EFBIG
            assert shards_in(folder) == old and checkpoint.load(folder, {}) == {"step": 1}
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@scenario(4)
def a_background_save_holds_the_values_at_the_call_and_completes_by_itself():
    x, go, write = flow.ones(8, **on(ALL, S(0))), threading.Event(), durable.write_atomically
    held = mock.patch.object(durable, "write_atomically", lambda *args: go.wait() and write(*args))
    with shared_folder() as folder, held:
        pending = checkpoint.save(folder, {"x": x}, background=True)
        assert not checkpoint.exists(folder)
        assert x.add_(1).sum().item() == 16
        go.set()
        while not checkpoint.exists(folder):
            time.sleep(0.01)
        pending.wait()
        assert checkpoint.load(folder, {"x": x})["x"].tolist() == [1] * 8


@scenario(4)
def one_rank_writes_and_reads_a_file_of_global_tensors():
    nest = {"x": [flow.arange(6.0, **on(ALL, S(0))), flow.ones(2, **on([0, 1], P))], "step": 3}
    with shared_folder() as folder:
        with pytest.raises(AssertionError, match=r"'x\.0' is global"):
            flow.save(nest, folder / "file")
        with pytest.raises(FileNotFoundError):
            flow.save(nest, folder / "nowhere" / "file", global_dst_rank=1)
        with pytest.raises(FileNotFoundError):
            flow.load(folder / "file", global_src_rank=3)
        flow.save(nest, folder / "file", global_dst_rank=1)
        mesh = flow.placement("cpu", MESH)
        for source, location, layout in [
            (3, None, on([3], (B,))),
            (3, mesh, on(MESH, (B, B))),
            (None, mesh, on(MESH, (B, B))),
        ]:
            is_reader = source in (None, flow.env.get_rank())
            loaded = flow.load(folder / "file" if is_reader else None, source, location)
            assert values(loaded) == values(nest)
            assert {"placement": loaded["x"][0].placement, "sbp": loaded["x"][0].sbp} == layout


test_scenario = as_test(__file__)
