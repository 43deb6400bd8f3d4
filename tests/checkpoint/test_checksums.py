"""Damage to a single file is found, wherever it is."""

import gzip
import io

import numpy as np
import pytest
import safetensors.numpy as reference
from safetensors import safe_open

import plait as flow
from checkpoint.states import V1, flip, values
from plait import checkpoint, safetensors
from plait._io import json_tree


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved"


def nest():
    return {"w": flow.arange(6.0).reshape(2, 3), "é": [flow.tensor([7]), flow.ones(0)], "step": 12}


def test_every_flipped_bit_is_refused():
    buffer = io.BytesIO()
    flow.save(nest(), buffer)
    data = bytearray(buffer.getvalue())
    for bit in range(8 * len(data)):
        data[bit // 8] ^= 1 << bit % 8
        with pytest.raises(ValueError, match="the buffer: "):
            flow.load(io.BytesIO(data))
        data[bit // 8] ^= 1 << bit % 8
    assert values(flow.load(io.BytesIO(data))) == values(nest())


def test_every_reader_finds_damage_and_writes_nothing(path):
    flow.save({"x": flow.ones(600_000)}, path)
    flip(path, -1)
    target = flow.zeros(600_000)
    for read in (
        flow.load,
        safetensors.load_file,
        lambda file: safetensors.open_file(file)["x"].load_into(target),
    ):
        with pytest.raises(ValueError, match=r"saved: 'x' is damaged.* 2097152 on"):
            read(path)
    assert not target.any()
    assert safetensors.load_file(path, verify=False)["x"][-2:].tolist() == [1, 0.25]


def test_an_export_has_checksums(path, tmp_path):
    checkpoint.save(tmp_path / "run", {"x": flow.ones(3)})
    checkpoint.export(tmp_path / "run", path)
    assert reference.load_file(path)["x"].tolist() == flow.load(path)["x"].tolist() == [1] * 3
    flip(path, -2)
    with pytest.raises(ValueError, match="'x' is damaged"):
        flow.load(path)


def test_another_library_may_write_it_anew_but_not_change_it(path):
    flow.save(nest(), path)
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    arrays = reference.load_file(path)
    reference.save_file(arrays, path, metadata | {"by": "another"})
    assert values(flow.load(path)) == values(nest())
    reference.save_file(arrays | {"w": arrays["w"].reshape(3, 2)}, path, metadata)
    with pytest.raises(ValueError, match=r"checksum of its header.*verify=False"):
        flow.load(path)


def test_copied_metadata_brings_no_stale_checksums(path):
    flow.save({"x": flow.ones(2)}, path)
    safetensors.save_file({"x": flow.zeros(2)}, path, safetensors.open_file(path).metadata)
    assert flow.load(path)["x"].tolist() == [0, 0]


def test_streams_that_cannot_seek_or_start_late(path):
    with gzip.open(path, "wb") as file:
        flow.save(nest(), file)
    with gzip.open(path) as file:
        assert values(flow.load(file)) == values(nest())
    with path.open("w+b") as file:
        file.write(b"abc")
        flow.save(nest(), file)
        file.seek(3)
        assert values(flow.load(file)) == values(nest())
        with pytest.raises(ValueError, match="it is empty"):
            flow.load(file)


def test_what_could_not_be_loaded_is_not_saved(path, tmp_path, monkeypatch):
    flow.save(list(range(200)), tmp_path / "long")
    checkpoint.save(tmp_path / "run", {"step": 1})
    monkeypatch.setattr(json_tree, "MOST_JSON_VALUES", 100)
    with pytest.raises(ValueError, match="long: its structure has more than 100 values"):
        flow.load(tmp_path / "long")
    with pytest.raises(ValueError, match="more than 100 values"):
        flow.save(list(range(200)), path)
    with pytest.raises(checkpoint.CheckpointError, match="more than 100 values"):
        checkpoint.save(tmp_path / "run", {"losses": [0.5] * 200})
    assert checkpoint.load(tmp_path / "run", {}) == {"step": 1}
    flow.save('\\",[{' * 200, path)
    assert flow.load(path) == '\\",[{' * 200


def test_a_stored_file_with_checksums_loads_and_is_checked(path):
    """Like the others in data/v1, the file is never made again."""
    path.write_bytes((V1 / "checksummed.safetensors").read_bytes())
    assert values(flow.load(path)) == values(nest())
    flip(path, -1)
    with pytest.raises(ValueError, match="is damaged"):
        flow.load(path)
    assert np.array_equal(reference.load_file(path)["é.0"], [7])
