"""plait.save and plait.load."""

import io
import os
import pickle

import numpy as np
import pytest
import safetensors.numpy as reference

import plait as flow
from checkpoint.states import PLAIN, values


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved"


def nest():
    grid = flow.arange(6.0).reshape(2, 3)
    return {
        "a.b": grid.T,
        "a": {"b": grid.to(flow.bfloat16), 3: (flow.tensor(True), flow.zeros(0, 2))},
        "__metadata__": flow.ones(1),
        "array": np.arange(4, dtype=np.uint32),
        "plain": PLAIN,
    }


@pytest.mark.parametrize("make", [nest, lambda: flow.ones(2), lambda: None, dict])
def test_a_value_comes_back_from_a_path_and_from_a_buffer(path, make):
    buffer = io.BytesIO()
    flow.save(make(), path)
    flow.save(make(), buffer)
    assert buffer.getvalue() == path.read_bytes()
    buffer.seek(0)
    assert (
        values(flow.load(path)) == values(flow.load(buffer, map_location="cpu")) == values(make())
    )


def test_a_flat_dict_is_a_plain_safetensors_file_both_ways(path):
    model, other = flow.nn.Linear(3, 2), flow.nn.Linear(3, 2)
    flow.save(model.state_dict(), path)
    arrays = reference.load_file(path)
    assert arrays.keys() == {"weight", "bias"}
    reference.save_file(arrays, path)
    other.load_state_dict(flow.load(path))
    assert values(other) == values(model)


def test_what_cannot_be_saved_is_named_and_the_old_file_stays(path):
    path.write_bytes(b"old")
    cycle = []
    cycle.append(cycle)
    with pytest.raises(TypeError, match=r"the set at 'a\.1'"):
        flow.save({"a": [0, {1}]}, path)
    with pytest.raises(TypeError, match=r"save its state_dict"):
        flow.save(flow.nn.ReLU(), path)
    with pytest.raises(ValueError, match="holds itself"):
        flow.save(cycle, path)
    with pytest.raises(AssertionError, match="'x' is local"):
        flow.save({"x": flow.ones(1)}, path, global_dst_rank=0)
    assert path.read_bytes() == b"old"


def test_a_link_is_followed_and_a_pipe_is_not_replaced(path, tmp_path):
    path.symlink_to("real")
    flow.save(7, path)
    assert path.is_symlink() and flow.load(tmp_path / "real") == 7
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        flow.save(7, tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_a_pickle_is_an_unknown_format(path):
    path.write_bytes(pickle.dumps({"weights": list(range(100))}))
    with pytest.raises(ValueError, match="not in the safetensors format"):
        flow.load(path)


@pytest.mark.parametrize(
    ("key", "text", "cause"),
    [
        ("version", "2", "version 2.*upgrade"),
        ("structure", "[", "malformed"),
        ("structure", '{"kind":"tensor","name":"y"}', "no tensor y"),
        ("structure", '{"kind":"array","dtype":"O","shape":[],"text":""}', "malformed"),
        ("structure", '{"kind":"dict","keys":[[]],"items":[1]}', "malformed"),
        ("structure", "null", "no place for 'x'"),
    ],
)
def test_bad_metadata_is_refused(path, key, text, cause):
    reference.save_file({"x": np.ones(1)}, path, {f"plait.{key}": text})
    with pytest.raises(ValueError, match=f"saved: .*{cause}"):
        flow.load(path)
