"""The header of a safetensors file: a little-endian length, then JSON that locates each tensor."""

from __future__ import annotations

import json
import math
import mmap
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeGuard

from plait._C import dtype

METADATA = "__metadata__"
LENGTH_BYTES = 8
LONGEST_HEADER = 100_000_000
MOST_AXES = 32

DTYPES = {
    "BOOL": dtype.bool, "U8": dtype.uint8, "I8": dtype.int8, "I16": dtype.int16,
    "I32": dtype.int32, "I64": dtype.int64, "F16": dtype.float16, "BF16": dtype.bfloat16,
    "F32": dtype.float32, "F64": dtype.float64,
}  # fmt: skip
CODES = {each: code for code, each in DTYPES.items()}
# A file may hold kinds that plait lacks; its other tensors can still be read.
_BITS = {code: 8 * each.itemsize for code, each in DTYPES.items()} | {
    "U16": 16, "U32": 32, "U64": 64, "C64": 64, "F4": 4, "F6_E2M3": 6, "F6_E3M2": 6,
    "F8_E4M3": 8, "F8_E5M2": 8, "F8_E8M0": 8, "F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8,
}  # fmt: skip
_LOOKALIKES = {
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the data with `git lfs pull`",
    b"PK\x03\x04": "it is a zip archive, as PyTorch's own files are; convert it to safetensors",
}


class Entry(NamedTuple):
    """Where a tensor lies. The offsets count from the end of the header."""

    code: str
    shape: tuple[int, ...]
    begin: int
    end: int


class Header(NamedTuple):
    """A header that has been checked against its file."""

    entries: dict[str, Entry]
    metadata: dict[str, str]
    data_start: int


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    return members


def parse_object(text: bytes, what: str) -> dict[str, Any]:
    """A JSON object in which no key repeats."""
    try:
        value = json.loads(text.decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not a JSON object")
    return value


def is_text_table(value: object) -> TypeGuard[dict[str, str]]:
    """Whether it maps strings to strings."""
    return isinstance(value, Mapping) and all(
        isinstance(each, str) for pair in value.items() for each in pair
    )


def _are_counts(values: object) -> bool:
    return isinstance(values, list) and all(type(each) is int and each >= 0 for each in values)


def _parse_entry(name: str, fields: object) -> Entry:
    if not isinstance(fields, dict) or not fields.keys() >= {"dtype", "shape", "data_offsets"}:
        raise ValueError(f"{name!r} lacks a dtype, a shape or data_offsets")
    code, shape, offsets = fields["dtype"], fields["shape"], fields["data_offsets"]
    if not isinstance(code, str) or code not in _BITS:
        raise ValueError(f"{name!r} has the unknown dtype {code!r}")
    if not _are_counts(shape) or len(shape) > MOST_AXES:
        raise ValueError(f"{name!r} has the invalid shape {shape!r:.100}")
    if not _are_counts(offsets) or len(offsets) != 2 or offsets[0] > offsets[1]:
        raise ValueError(f"{name!r} has the invalid data_offsets {offsets!r:.100}")
    # The strides of an empty tensor can overflow too.
    if math.prod(size or 1 for size in shape) * _BITS[code] >= 1 << 63:
        raise ValueError(f"the size of {name!r} overflows: its shape is {shape!r:.100}")
    begin, end = offsets
    bits = math.prod(shape) * _BITS[code]
    if bits != 8 * (end - begin):
        raise ValueError(
            f"{name!r} has {end - begin} bytes, but {code} of shape {shape} needs {bits / 8:.17g}"
        )
    return Entry(code, tuple(shape), begin, end)


def _check_tiling(entries: dict[str, Entry], data_start: int, size: int) -> None:
    reached = 0
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].begin, item[1].end)):
        if entry.begin < reached:
            raise ValueError(f"{name!r} overlaps the tensor before it")
        if entry.begin > reached:
            raise ValueError(f"there is a gap of {entry.begin - reached} bytes before {name!r}")
        reached = entry.end
    needed = data_start + reached
    if size < needed:
        raise ValueError(f"it is truncated: it has {size} bytes, and its tensors need {needed}")
    if size > needed:
        raise ValueError(f"{size - needed} bytes follow its last tensor")


def parse_header(file: mmap.mmap) -> Header:
    """Raises ValueError, with the cause, unless the header describes exactly this file."""
    length = int.from_bytes(file[:LENGTH_BYTES], "little")
    data_start = LENGTH_BYTES + length
    if length > LONGEST_HEADER or data_start > len(file):
        for start, cause in _LOOKALIKES.items():
            if file[: len(start)] == start:
                raise ValueError(cause)
        if length > LONGEST_HEADER:
            raise ValueError(
                f"it is not in the safetensors format: its header would have {length} bytes, "
                f"and the limit is {LONGEST_HEADER}"
            )
        raise ValueError(f"it is truncated: its {len(file)} bytes end inside the header")

    members = parse_object(file[LENGTH_BYTES:data_start], "its header")
    metadata = members.pop(METADATA, None)
    if metadata is not None and not is_text_table(metadata):
        raise ValueError(f"its {METADATA} must hold strings only")
    entries = {name: _parse_entry(name, fields) for name, fields in members.items()}
    _check_tiling(entries, data_start, len(file))
    return Header(entries, metadata or {}, data_start)


def format_header(entries: Mapping[str, Entry], metadata: Mapping[str, str] | None) -> bytes:
    """The bytes that come before the data, padded so that the data is aligned."""
    members: dict[str, object] = {METADATA: dict(metadata)} if metadata else {}
    for name, (code, shape, begin, end) in entries.items():
        members[name] = {"dtype": code, "shape": shape, "data_offsets": (begin, end)}
    text = json.dumps(members, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > LONGEST_HEADER:
        raise ValueError(f"a header of {len(text)} bytes is over the limit of {LONGEST_HEADER}")
    return len(text).to_bytes(LENGTH_BYTES, "little") + text
