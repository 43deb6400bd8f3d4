"""Checksums of stored tensors, and how a single file keeps them in its metadata.

A tensor has one for each chunk of its bytes, so a rank that needs a region checks only the chunks
that the region touches. api/saved_file.cpp has the C++ reader of the same metadata.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from plait import _C
from plait.safetensors._format import Entry, format_header

Counts: TypeAlias = tuple[int, ...]

CHUNK_BYTES = 1 << 20
CHECKSUM_DIGITS = 16

VERSION = "1"
VERSION_KEY, STRUCTURE_KEY = "plait.version", "plait.structure"
_DATA_KEY, _HEADER_KEY = "plait.data_checksums", "plait.header_checksum"
# The one checksum that a plan's file has if it has none for its chunks.
WHOLE_KEY = "plait.checksum"
CHECKSUM_KEYS = _DATA_KEY, _HEADER_KEY, WHOLE_KEY
# transformers refuses a file whose metadata does not name a framework's conventions.
METADATA = {"format": "pt", VERSION_KEY: VERSION}


class Block(NamedTuple):
    """A box within a tensor."""

    offset: Counts
    size: Counts

    @staticmethod
    def whole(shape: Counts) -> Block:
        """All of a tensor."""
        return Block((0,) * len(shape), shape)

    def overlap(self, other: Block) -> Block | None:
        """What it shares with the other, if anything."""
        offset = tuple(map(max, self.offset, other.offset))
        sides = zip(offset, self.offset, self.size, other.offset, other.size, strict=True)
        size = tuple(min(a + m, b + n) - first for first, a, m, b, n in sides)
        return Block(offset, size) if min(size, default=1) > 0 else None

    def within(self, origin: Counts) -> Block:
        """The same box, counted from another corner."""
        return Block(tuple(a - b for a, b in zip(self.offset, origin, strict=True)), self.size)

    @property
    def slices(self) -> tuple[slice, ...]:
        """Its index into an array."""
        return tuple(slice(a, a + n) for a, n in zip(self.offset, self.size, strict=True))


def touched_chunks(block: Block, shape: Counts, itemsize: int, chunk_bytes: int) -> set[int]:
    """The chunks of a row-major array that hold any byte of a block, which is not empty."""
    strides = [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    starts = [sum(a * stride for a, stride in zip(block.offset, strides, strict=True))]
    span = itemsize
    for count, stride in zip(block.size, strides, strict=True):
        # Steps of at most a chunk skip none, so such an axis only widens each span.
        if stride > chunk_bytes:
            starts = [start + i * stride for start in starts for i in range(count)]
        else:
            span += (count - 1) * stride
    ends = ((start // chunk_bytes, (start + span - 1) // chunk_bytes) for start in starts)
    return {chunk for first, last in ends for chunk in range(first, last + 1)}


def checksums_of(data: NDArray[np.uint8]) -> str:
    """One for each chunk, joined."""
    starts = range(0, len(data), CHUNK_BYTES)
    return "".join(_C.checksum(data[start : start + CHUNK_BYTES]) for start in starts)


def _digits_for(entry: Entry) -> int:
    return CHECKSUM_DIGITS * -((entry.begin - entry.end) // CHUNK_BYTES)


def _header_checksum(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> str:
    """It covers what the header means and not its text, which another library may lay out anew."""
    texts = [metadata.get(key, "") for key in ("format", VERSION_KEY, STRUCTURE_KEY, _DATA_KEY)]
    types = [[name, entries[name].code, entries[name].shape] for name in sorted(entries)]
    return _C.checksum(json.dumps([*texts, types], separators=(",", ":")).encode())


class ChecksummedHeader:
    """The header of a file that is being written. Its length does not depend on the checksums."""

    def __init__(self, entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> None:
        self._entries, self._metadata = entries, metadata
        self._checksums = {name: "0" * _digits_for(entries[name]) for name in sorted(entries)}

    def add(self, name: str, data: NDArray[np.uint8]) -> memoryview:
        """Takes the checksums of a tensor's bytes, and gives those back."""
        self._checksums[name] = checksums_of(data)
        return data.data

    def format(self) -> bytes:
        """The bytes that come before the data. They are final once each tensor has been added."""
        metadata = {**self._metadata, _DATA_KEY: "".join(self._checksums.values())}
        metadata[_HEADER_KEY] = _header_checksum(self._entries, metadata)
        return format_header(self._entries, metadata)


def read_checksums(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> dict[str, str]:
    """Those of each tensor, if the file has any. Raises ValueError if its header is damaged."""
    # Either key asks for the other, so damage to the name of one cannot switch the check off.
    has_checksums = _DATA_KEY in metadata or _HEADER_KEY in metadata
    if not has_checksums or metadata.get(VERSION_KEY, VERSION) != VERSION:
        return {}
    if (
        metadata.get(_HEADER_KEY) != _header_checksum(entries, metadata)
        or _DATA_KEY not in metadata
    ):
        raise ValueError(
            "it is damaged: the checksum of its header does not match. If another program has "
            "changed it on purpose, plait.safetensors.load_file(path, verify=False) reads it"
        )
    checksums, start = {}, 0
    for name in sorted(entries):
        end = start + _digits_for(entries[name])
        checksums[name], start = metadata[_DATA_KEY][start:end], end
    return checksums
