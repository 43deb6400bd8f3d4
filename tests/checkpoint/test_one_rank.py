"""plait.checkpoint in one process: state, damage, mismatches, folders and export."""

import json
import os
import subprocess

import numpy as np
import pytest
import safetensors.numpy as reference

import plait as flow
from checkpoint.states import PLAIN, flip, shards_in, train, training, values
from plait import _C, checkpoint
from plait.checkpoint import CheckpointError
from plait.checkpoint._index import INDEX_NAME
from plait.safetensors._checksums import Block, touched_chunks
from support.jobs import PLAIT


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "runs" / "latest"


@pytest.fixture
def saved(folder):
    state = training()
    train(state, 3)
    checkpoint.save(folder, state | {"step": 3})
    return state


def everything(state):
    return values([state, flow.get_rng_state()])


@pytest.mark.parametrize("steps", [0, 2])
def test_c3_a_fresh_optimizer_resumes_and_saving_changes_nothing(folder, steps):
    unbroken = training()
    train(unbroken, 4)
    first = training()
    train(first, steps)

    def watched():
        return everything([first, [each.grad for each in first["model"].parameters()]])

    before = watched()
    checkpoint.save(folder, first)
    assert watched() == before

    resumed = training(seed=1)
    train(checkpoint.load(folder, resumed), 4 - steps)
    assert values(resumed) == values(unbroken)


def test_state_that_an_optimizer_has_gained_since_is_dropped(folder):
    state = training()
    checkpoint.save(folder, state)
    before = everything(state)
    train(state, 2)
    assert everything(checkpoint.load(folder, state)) == before


def test_plain_values_come_back_asked_for_or_not(folder):
    checkpoint.save(
        folder, {"step": 3, "plain": PLAIN, "nest": [flow.ones(2), 5], "x": flow.ones(1)}
    )
    target = flow.zeros(2, dtype=flow.float64)
    loaded = checkpoint.load(folder, {"step": 0, "nest": [target, 0]})
    assert loaded["nest"][0] is target and target.tolist() == [1, 1]
    assert values(loaded) == values({"step": 3, "plain": PLAIN, "nest": [target, 5]})


def test_every_flipped_byte_is_found_and_changes_nothing(folder):
    checkpoint.save(folder, {"a": flow.ones(2), "b": flow.ones(3), "step": 1})
    [shard] = shards_in(folder)
    state = {"a": flow.zeros(2), "b": flow.zeros(3), "step": 0}
    before = everything(state)
    for path in (folder / INDEX_NAME, shard):
        for position in range(path.stat().st_size):
            flip(path, position)
            with pytest.raises(CheckpointError, match=path.name):
                checkpoint.load(folder, state)
            flip(path, position)
    flip(shard, -1)
    with pytest.raises(CheckpointError, match=f"{shard.name}: 'b' is damaged"):
        checkpoint.load(folder, state)
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"{shard.name}: it is missing, and 'a' needs it"):
        checkpoint.load(folder, state)
    assert everything(state) == before


class Refuses:
    def state_dict(self):
        return {}

    def load_state_dict(self, _):
        raise ValueError("not this one")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda _: {"epoch": 0}, "has no 'epoch'"),
        (lambda _: {"step": flow.ones(1)}, "'step' was saved as .*int"),
        (
            lambda _: {"model": flow.nn.Linear(5, 2)},
            r"'model.weight' .* \(2, 6\), but has \(2, 5\)",
        ),
        (lambda _: {"model": flow.nn.Linear(6, 2, bias=False)}, r"no place for the saved \['bias"),
        (lambda _: {"model": flow.nn.BatchNorm1d(2)}, r"was saved without \['running_mean"),
        (lambda s: {"optimizer": flow.optim.SGD(s["model"].parameters())}, "not saved from a SGD"),
        (lambda s: {"optimizer": flow.optim.AdamW([s["model"].bias])}, r"groups of \[2\]"),
        (lambda _: {"step": Refuses()}, "not this one"),
    ],
)
def test_a_load_that_does_not_fit_names_the_cause_and_changes_nothing(folder, saved, change, cause):
    state = training(seed=1)
    train(state, 1)
    state |= change(state)
    before = everything(state)
    with pytest.raises(ValueError, match=cause):
        checkpoint.load(folder, state)
    assert everything(state) == before


def piece(offset, shape, file=0):
    return {"file": file, "offset": offset, "shape": shape, "checksums": "0" * 16}


@pytest.mark.parametrize(
    ("change", "pieces", "cause"),
    [
        ({"files": ["../outside"]}, [], "not a plain file name"),
        ({"chunk_bytes": 0}, [], "chunk_bytes"),
        ({"chunk_bytes": 4}, [piece([0], [4])], "number of checksums"),
        ({}, [piece([0], [4], file=1)], "not listed"),
        ({}, [piece([2**64 - 1], [2])], "lies outside"),
        ({}, [piece([0], [3])], "exactly once"),
        ({}, [piece([0], [2]), piece([1], [2])], "exactly once"),
        ({}, [piece([0], [4]), piece([0], [4])], "exactly once"),
    ],
)
def test_an_index_with_a_right_checksum_must_still_make_sense(tmp_path, change, pieces, cause):
    tensors = {"x": {"dtype": "F32", "shape": [4], "pieces": pieces}}
    contents = {"chunk_bytes": 64, "files": ["a"], "tensors": tensors, "state": "0", "random": "0"}
    text = json.dumps(contents | change).encode()
    (tmp_path / INDEX_NAME).write_bytes(_C.seal_checkpoint_index(text))
    with pytest.raises(CheckpointError, match=f"{INDEX_NAME}: .*{cause}"):
        checkpoint.load(tmp_path, {})


def test_a_later_version_is_refused_by_number(folder, saved):
    index = folder / INDEX_NAME
    index.write_text(index.read_text().replace('"version":1', '"version":12'))
    with pytest.raises(CheckpointError, match=r"version 12.*upgrade"):
        checkpoint.load(folder, {})


def test_the_chunks_that_are_checked_are_just_those_that_hold_the_block():
    random = np.random.default_rng(0)
    for _ in range(300):
        shape = tuple(random.integers(1, 7, random.integers(0, 4)).tolist())
        offset = tuple(int(random.integers(n)) for n in shape)
        size = tuple(int(random.integers(n - a)) + 1 for n, a in zip(shape, offset, strict=True))
        block, chunk_bytes = Block(offset, size), 4 * int(random.integers(1, 12))
        positions = 4 * np.arange(np.prod(shape, dtype=int)).reshape(shape)[block.slices]
        assert touched_chunks(block, shape, 4, chunk_bytes) == {*np.ravel(positions // chunk_bytes)}


def test_what_is_not_a_checkpoint_is_left_alone(tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    for path in (tmp_path, notes):
        with pytest.raises(FileExistsError):
            checkpoint.save(path, {"step": 1})
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        checkpoint.load(tmp_path, {})
    with pytest.raises(TypeError, match="must be a dict"):
        checkpoint.save(tmp_path / "new", flow.nn.ReLU())
    assert not checkpoint.exists(tmp_path)
    assert os.listdir(tmp_path) == [notes.name] and notes.read_text() == "mine"


def test_saving_again_replaces_only_the_checkpoints_own_files(folder, saved):
    [old] = shards_in(folder)
    (folder / "notes.txt").write_text("mine")
    checkpoint.save(folder, {"step": 4})
    (folder / "notes.txt").unlink()
    [new] = shards_in(folder)
    assert new != old and checkpoint.load(folder, {}) == {"step": 4}


def test_export_gives_both_names_of_a_tie_that_is_stored_once(folder, tmp_path):
    model = flow.nn.Sequential(flow.nn.Linear(2, 2, bias=False), flow.nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    checkpoint.save(folder, {"model": model, "x": flow.ones(1)})
    assert reference.load_file(*shards_in(folder)).keys() == {"model.0.weight", "x"}
    out = tmp_path / "out"
    assert checkpoint.export(folder, out) == ["model.0.weight", "model.1.weight", "x"]
    subprocess.run([PLAIT, "export", folder, out, "--key", "model"], check=True)
    assert values(flow.load(out)) == values(model)


def test_export_refuses_damage_and_replaces_no_other_kind_of_file(folder, saved, tmp_path):
    [shard] = shards_in(folder)
    (tmp_path / "notes").write_text("mine")
    for out in (shard, tmp_path / "notes"):
        with pytest.raises(FileExistsError):
            checkpoint.export(folder, out)
    flip(shard, -1)
    job = subprocess.run(
        [PLAIT, "export", folder, tmp_path / "out"], capture_output=True, text=True
    )
    assert job.returncode == 1
    assert job.stderr.startswith("plait export: ") and "is damaged" in job.stderr
    assert sorted(os.listdir(tmp_path)) == ["notes", "runs"]
