"""plait.safetensors against the reference library, and against files made byte by byte."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy as reference
from safetensors import deserialize, safe_open

import plait as flow
from plait import safetensors

KINDS = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
ARRAYS = {kind: (np.arange(15).reshape(3, 5) % 7).astype(kind) for kind in KINDS} | {
    "scalar": np.array(2.5, "f"),
    "empty": np.zeros((0, 3), "f"),
    "naïve/名前": np.array([-1, 1 << 40]),
}
# The top halves of 1.0, -2.5, 3.140625 and infinity.
BF16_BYTES = np.array([0x3F80, 0xC020, 0x4049, 0x7F80], "<u2").tobytes()
BF16_VALUES = [1.0, -2.5, 3.140625, np.inf]


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def file_of(header, data=bytes(8), misalignment=0):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    text += b" " * ((misalignment - len(text)) % 8)
    return len(text).to_bytes(8, "little") + text + data


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, err_msg=name, strict=True)


def test_reads_what_the_reference_writes(path):
    reference.save_file(ARRAYS, path, {"format": "pt"})
    file = safetensors.open_file(path)
    assert file.metadata == {"format": "pt"}
    assert_same({name: each.array() for name, each in file.items()}, ARRAYS)
    assert_same({name: each.numpy() for name, each in safetensors.load_file(path).items()}, ARRAYS)


def test_the_reference_reads_what_it_writes_and_finds_it_aligned(path):
    tensors = {name: flow.tensor(array) for name, array in ARRAYS.items()}
    tensors["strided"] = tensors["float32"].clone().requires_grad_().T[::2]
    safetensors.save_file(tensors, path, {"by": "plait"}, shapes={"int8": (15,)})
    changed = {"strided": ARRAYS["float32"].T[::2], "int8": ARRAYS["int8"].ravel()}
    assert_same(reference.load_file(path), ARRAYS | changed)
    with safe_open(path, "np") as file:
        assert file.metadata() == {"by": "plait"}
    assert all(each.array().flags.aligned for each in safetensors.open_file(path).values())
    assert os.listdir(path.parent) == [path.name]


def test_a_file_without_tensors(path):
    safetensors.save_file({}, path)
    assert reference.load_file(path) == safetensors.load_file(path) == {}


@pytest.mark.parametrize("misalignment", range(8))
def test_data_may_start_at_any_byte(path, misalignment):
    header = {"a": entry("F64", [2], [0, 16]), "b": entry("BF16", [2, 2], [16, 24])}
    path.write_bytes(file_of(header, np.array([1.5, -3.0]).tobytes() + BF16_BYTES, misalignment))
    tensors = safetensors.load_file(path)
    assert tensors["a"].tolist() == [1.5, -3.0]
    assert tensors["b"].dtype is flow.bfloat16
    assert tensors["b"].flatten().tolist() == BF16_VALUES


def test_bfloat16_is_written_bit_for_bit(path):
    safetensors.save_file({"b": flow.tensor(BF16_VALUES, dtype=flow.bfloat16)}, path)
    [(_, stored)] = deserialize(path.read_bytes())
    assert (stored["dtype"], bytes(stored["data"])) == ("BF16", BF16_BYTES)


@pytest.mark.parametrize("dtype", [flow.float16, flow.bfloat16, flow.float32, flow.float64])
@pytest.mark.parametrize(
    ("code", "data"), [("BF16", BF16_BYTES), ("F16", np.array(BF16_VALUES, "<f2").tobytes())]
)
def test_loading_converts_the_dtype_and_takes_another_shape(path, code, data, dtype):
    path.write_bytes(file_of({"x": entry(code, [4])}, data, misalignment=3))
    target = flow.nn.Parameter(flow.empty(2, 2, dtype=dtype))
    safetensors.open_file(path)["x"].reshape((2, 2)).load_into(target)
    assert target.flatten().tolist() == BF16_VALUES


def test_a_shape_or_a_kind_that_does_not_fit_names_the_file_and_the_tensor(path):
    path.write_bytes(file_of({"x": entry(), "tiny": entry("F4", [2, 3], [8, 11])}, bytes(11)))
    file = safetensors.open_file(path)
    assert file["x"].tensor().tolist() == [0, 0]
    with pytest.raises(ValueError, match=r"weights.safetensors: 'x' has shape \[2\], but \[1, 2\]"):
        file["x"].load_into(flow.empty(1, 2))
    with pytest.raises(ValueError, match=r"weights.safetensors: 'x' has shape \[2\], but \[3\]"):
        file["x"].reshape((3,))
    with pytest.raises(ValueError, match=r"weights.safetensors: 'tiny' is F4"):
        file["tiny"].tensor()


# Bytes and their values, from the definitions of the formats.
FLOAT8 = {
    "F8_E4M3": {0x38: 1, 0x01: 2**-9, 0x7E: 448, 0xC5: -3.25, 0x7F: np.nan},
    "F8_E5M2": {0x3C: 1, 0x01: 2**-16, 0x7B: 57344, 0xFC: -np.inf, 0x7D: np.nan},
    "F8_E4M3FNUZ": {0x40: 1, 0x01: 2**-10, 0x7F: 240, 0xFF: -240, 0x80: np.nan},
    "F8_E5M2FNUZ": {0x40: 1, 0x01: 2**-17, 0x7F: 57344, 0xFC: -32768, 0x80: np.nan},
    "F8_E8M0": {0x7F: 1, 0x01: 2**-126, 0xFE: 2.0**127, 0x80: 2, 0xFF: np.nan},
}


@pytest.mark.parametrize("code", FLOAT8)
def test_8_bit_floats_fill_a_wider_tensor(path, code):
    header = {"x": entry(code, [5], [0, 5]), "one": entry(code, [], [5, 6])}
    path.write_bytes(file_of(header, bytes([*FLOAT8[code], next(iter(FLOAT8[code]))])))
    expected, stored = list(FLOAT8[code].values()), safetensors.open_file(path)["x"]
    for dtype in (flow.bfloat16, flow.float32, flow.float64):
        stored.load_into(target := flow.zeros(5, dtype=dtype))
        np.testing.assert_array_equal(target.numpy(), expected)
    np.testing.assert_array_equal(stored.array(), expected)
    assert flow.load(path)["one"].tolist() == 1


@pytest.mark.parametrize(
    ("kind", "wider", "narrow"),
    [("uint16", flow.int32, flow.int16), ("uint32", flow.int64, flow.int32)],
)
def test_unsigned_integers_fill_a_tensor_that_holds_their_values(path, kind, wider, narrow):
    largest = int(np.iinfo(kind).max)
    reference.save_file({"x": np.array([3, largest], kind), "y": np.array([3, 4], kind)}, path)
    file, target = safetensors.open_file(path), flow.zeros(2, dtype=narrow)
    assert (file["x"].tensor().dtype, file["x"].tensor().tolist()) == (wider, [3, largest])
    with pytest.raises(ValueError, match=f"holds {largest}, which does not fit"):
        file["x"].load_into(target)
    assert target.tolist() == [0, 0]
    file["y"].load_into(target)
    assert target.tolist() == [3, 4]


def test_64_unsigned_bits_fill_a_float_or_must_fit_63(path):
    reference.save_file({"x": np.array([2**63], "uint64")}, path)
    stored, target = safetensors.open_file(path)["x"], flow.zeros(1)
    stored.load_into(target)
    assert target.item() == 2**63
    with pytest.raises(ValueError, match="does not fit"):
        stored.tensor()


BAD_FILES = [
    ("it is empty", b""),
    ("truncated", b"\x10\0\0"),
    ("truncated", file_of({"x": entry()})[:20]),
    ("truncated", file_of({"x": entry()})[:-1]),
    ("1 bytes follow", file_of({"x": entry()}) + b"\0"),
    ("the limit is 100000000", (100_000_001).to_bytes(8, "little") + b"{}"),
    ("not in the safetensors format", b"<!DOCTYPE html><html></html>"),
    ("Git LFS", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
    ("zip archive", b"PK\x03\x04\0\0\x08\x08" + bytes(40)),
    ("not valid JSON", file_of(b'{"x": ')),
    ("not valid JSON", file_of(b'{"\xff": 1}')),
    ("not valid JSON", file_of(b"[" * 100_000)),
    ("not a JSON object", file_of([])),
    ("'x' appears twice", file_of(b'{"x":%b,"x":%b}' % ((json.dumps(entry()).encode(),) * 2))),
    ("strings only", file_of({"__metadata__": {"step": 3}, "x": entry()})),
    ("'x' lacks", file_of({"x": {"dtype": "F32", "shape": [2]}})),
    ("'x' lacks", file_of({"x": 3})),
    ("unknown dtype 'F31'", file_of({"x": entry("F31")})),
    ("unknown dtype", file_of({"x": entry(["F32"])})),
    ("invalid shape", file_of({"x": entry(shape=[-1, -2])})),
    ("invalid shape", file_of({"x": entry(shape=[2.0])})),
    ("invalid shape", file_of({"x": entry(shape=[True, 2])})),
    ("invalid shape", file_of({"x": entry(shape=[1] * 99 + [2])})),
    ("overflows", file_of({"x": entry(shape=[(1 << 62) + 1, 2])})),
    ("overflows", file_of({"x": entry(shape=[0, 1 << 40, 1 << 40], offsets=[0, 0])}, b"")),
    ("invalid data_offsets", file_of({"x": entry(offsets=[8, 0])})),
    ("invalid data_offsets", file_of({"x": entry(offsets=[0, 4, 8])})),
    ("has 8 bytes, but F32 of shape [3] needs 12", file_of({"x": entry(shape=[3])})),
    ("needs 1.5", file_of({"x": entry("F4", [3], [0, 2])}, bytes(2))),
    ("'y' overlaps", file_of({"x": entry(), "y": entry(offsets=[4, 12])}, bytes(12))),
    ("gap of 4 bytes before 'x'", file_of({"x": entry(offsets=[4, 12])}, bytes(12))),
]


@pytest.mark.parametrize(("cause", "content"), BAD_FILES, ids=[cause for cause, _ in BAD_FILES])
def test_a_bad_file_is_one_error_with_its_name_and_the_cause(path, cause, content):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}: .*{re.escape(cause)}"):
        safetensors.open_file(path)


def test_what_is_no_file_is_refused_without_waiting(path):
    with pytest.raises(FileNotFoundError):
        safetensors.open_file(path)
    os.mkfifo(path)
    for each in (path, path.parent):
        with pytest.raises(ValueError, match="not a regular file"):
            safetensors.open_file(each)


@pytest.fixture
def index_of(tmp_path):
    """Opens an index beside the shards `one` (a, b) and `two` (c), a link as in a cache."""
    folder = tmp_path / "model"
    folder.mkdir()
    reference.save_file({"a": ARRAYS["int8"], "b": ARRAYS["bool"]}, folder / "one")
    reference.save_file({"c": ARRAYS["float32"]}, tmp_path / "blob")
    (folder / "two").symlink_to(tmp_path / "blob")

    def open_index(weight_map):
        (folder / "index.json").write_text(json.dumps({"weight_map": weight_map}))
        return safetensors.open_index(folder / "index.json")

    return open_index


def test_shards_read_as_one_file(index_of):
    file = index_of({"a": "one", "c": "two", "b": "one"})
    expected = {"a": ARRAYS["int8"], "b": ARRAYS["bool"], "c": ARRAYS["float32"]}
    assert_same({name: each.array() for name, each in file.items()}, expected)


@pytest.mark.parametrize("shard", ["../blob", "{outside}/blob", "..\\blob", "..", "", "two\0"])
def test_an_index_cannot_lead_out_of_its_folder(index_of, tmp_path, shard):
    with pytest.raises(ValueError, match=r"index.json: the shard .* is not a plain file name"):
        index_of({"c": shard.format(outside=tmp_path)})


@pytest.mark.parametrize(
    ("weight_map", "cause"),
    [
        (None, "no weight_map"),
        ({"a": 1}, "no weight_map"),
        ({"c": "three"}, "'three' is missing"),
        ({"c": "two", "d": "two"}, "lists 'd' in two, which lacks"),
        ({"a": "one"}, "one holds 'b', which is not listed"),
    ],
)
def test_an_index_must_agree_with_its_shards(index_of, weight_map, cause):
    with pytest.raises(ValueError, match=f"index.json: .*{cause}"):
        index_of(weight_map)


def test_loading_leaves_none_of_the_file_resident(path):
    reference.save_file({"x": np.ones(1 << 20, "f")}, path)
    stored = safetensors.open_file(path)["x"]

    def resident_kib():
        maps = Path("/proc/self/smaps").read_text()
        return int(re.search(rf"{re.escape(str(path))}\n.*?^Rss: +(\d+)", maps, re.S | re.M)[1])

    assert stored.array().sum() == 1 << 20
    assert resident_kib() >= 4096
    assert stored.tensor().sum().item() == 1 << 20
    assert resident_kib() == 0


@pytest.mark.parametrize(
    ("tensors", "options", "error"),
    [
        ({"__metadata__": flow.ones(1)}, {}, ValueError),
        ({"x": [1.0]}, {}, TypeError),
        ({"x": flow.ones(1)}, {"metadata": {"step": 3}}, TypeError),
        ({"x": flow.ones(4)}, {"shapes": {"x": (3,)}}, ValueError),
    ],
)
def test_bad_arguments_write_nothing(path, tensors, options, error):
    with pytest.raises(error, match="save_file"):
        safetensors.save_file(tensors, path, **options)
    assert os.listdir(path.parent) == []


def test_every_layout_loads_without_a_transfer_and_saves_the_whole_value(launch, tmp_path):
    whole = np.arange(10, dtype="<f4").reshape(2, 5)
    halves = (whole.view("<u4") >> 16).astype("<u2")
    header = {"F32": entry("F32", [2, 5], [0, 40]), "BF16": entry("BF16", [2, 5], [40, 60])}
    (tmp_path / "in").write_bytes(file_of(header, whole.tobytes() + halves.tobytes(), 3))
    script = """
        import plait as flow
        from plait import safetensors
        from plait.sbp import broadcast as B, partial_sum as P, split as S

        layouts = [([0, 1, 2], each) for each in (B, P, S(0), S(1))]
        layouts += [([2, 0], S(1)), ([[2], [1]], (S(1), S(0)))]
        tensors = {"local": flow.arange(10.0).reshape(2, 5)}
        with flow.comm.trace() as trace:
            for name, stored in safetensors.open_file("in").items():
                for number, (ranks, sbp) in enumerate(layouts):
                    target = flow.empty(2, 5, placement=flow.placement("cpu", ranks), sbp=sbp)
                    stored.load_into(target)
                    tensors[f"{name} {number}"] = target
        assert not trace.events
        safetensors.save_file(tensors, "out", writer=1)
        assert len(safetensors.open_file("out")) == 13
    """
    launch(script, 3)
    names = ["local", *(f"{code} {number}" for code in header for number in range(6))]
    assert_same(reference.load_file(tmp_path / "out"), dict.fromkeys(names, whole))


def test_saving_holds_one_whole_tensor_at_a_time(launch):
    launch("""
        import plait as flow
        from plait import safetensors

        where = {"placement": flow.placement.all("cpu"), "sbp": flow.sbp.split(0)}
        tensors = {str(i): flow.ones(512, 512, **where) for i in range(8)}
        flow.memory.reset_peak()
        before = flow.memory.peak()
        safetensors.save_file(tensors, "out")
        wholes = (flow.memory.peak() - before) / (512 * 512 * 4)
        assert wholes < (1.1 if flow.env.get_rank() == 0 else 0.1), wholes
    """)


def test_a_failed_write_raises_on_every_rank_and_keeps_the_old_file(launch, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "out").write_bytes(b"old")
    script = """
        import errno, resource
        import plait as flow
        from plait import safetensors

        where = {"placement": flow.placement.all("cpu"), "sbp": flow.sbp.split(0)}
        tensors = {str(i): flow.ones(128, 128, **where) for i in range(4)}
        flow.comm.barrier()
        tensors["0"].numpy()
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        for path in ("folder/out", "nowhere/out"):
            try:
                safetensors.save_file(tensors, path)
            except OSError as error:
                print(errno.errorcode[error.errno], error.filename)
        assert tensors["3"].sum().item() == 128 * 128
    """
    lines = sorted(launch(script).stdout.splitlines())
    assert lines == ["EFBIG folder/out"] * 2 + ["ENOENT nowhere/out"] * 2
    assert os.listdir(tmp_path / "folder") == ["out"]
    assert (tmp_path / "folder" / "out").read_bytes() == b"old"
