"""Reading any block of a saved tensor from the pieces that it touches."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plait import _C
from plait._tensor import Tensor
from plait._together import CheckpointError
from plait.checkpoint._index import CHECKSUM_DIGITS, Counts, Piece, read_index
from plait.safetensors import StoredTensor, open_file
from plait.safetensors._format import DTYPES

# A map holds a file descriptor, and there is a shard for each rank that saved.
_MOST_OPEN_SHARDS = 256


class Block(NamedTuple):
    """A box within a tensor."""

    offset: Counts
    size: Counts

    @staticmethod
    def whole(shape: Counts) -> Block:
        """All of a tensor."""
        return Block((0,) * len(shape), shape)

    def overlap(self, piece: Piece) -> Block | None:
        """What it shares with the piece, if anything."""
        offset = tuple(map(max, self.offset, piece.offset))
        sides = zip(offset, self.offset, self.size, piece.offset, piece.shape, strict=True)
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


class Reader:
    """An open checkpoint. It opens a shard only when a block needs it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.index = read_index(folder)
        self._open = functools.lru_cache(_MOST_OPEN_SHARDS)(open_file)

    def dtype_of(self, name: str) -> _C.dtype:
        """Raises CheckpointError for a kind that plait lacks."""
        code = self.index.tensors[name].dtype
        if code not in DTYPES:
            raise CheckpointError(f"{self.folder}: {name!r} is {code}, which plait cannot hold")
        return DTYPES[code]

    def verify(self, name: str, block: Block) -> None:
        """Raises CheckpointError if a byte that `read` would use is damaged or missing."""
        itemsize, step = self.dtype_of(name).itemsize, self.index.chunk_bytes
        for piece, stored, common in self._sources(name, block):
            data = stored.array().reshape(-1).view(np.uint8)
            needed = touched_chunks(common.within(piece.offset), piece.shape, itemsize, step)
            for chunk in sorted(needed):
                wanted = piece.checksums[chunk * CHECKSUM_DIGITS : (chunk + 1) * CHECKSUM_DIGITS]
                if _C.checksum(data[chunk * step : (chunk + 1) * step]) != wanted:
                    raise CheckpointError(
                        f"{stored.path}: {name!r} is damaged: the checksum of its bytes from "
                        f"{chunk * step} on does not match"
                    )
            stored.release()

    def read(self, name: str, block: Block) -> Tensor:
        """A local copy of a block, which `verify` has passed."""
        result = _C.empty(block.size, self.dtype_of(name))
        if _C.is_blank(result):
            return result
        is_bfloat16 = result.dtype is _C.dtype.bfloat16
        values = _C.to_array(_C.reinterpret(result, _C.dtype.int16) if is_bfloat16 else result)
        for piece, stored, common in self._sources(name, block):
            source = stored.array()[common.within(piece.offset).slices]
            values[common.within(block.offset).slices] = source
            stored.release()
        return result

    def _sources(self, name: str, block: Block) -> Iterator[tuple[Piece, StoredTensor, Block]]:
        for piece in self.index.tensors[name].pieces:
            if (common := block.overlap(piece)) is not None:
                yield piece, self._stored(name, piece), common

    def _stored(self, name: str, piece: Piece) -> StoredTensor:
        path = self.folder / self.index.files[piece.file]
        try:
            stored = self._open(path).get(name)
        except FileNotFoundError:
            raise CheckpointError(f"{path}: it is missing, and {name!r} needs it") from None
        except ValueError as error:
            raise CheckpointError(f"{error}; {name!r} needs this file") from None
        wanted = self.index.tensors[name].dtype, piece.shape
        if stored is None or (stored.code, stored.shape) != wanted:
            raise CheckpointError(f"{path}: it lacks the piece of {name!r} that the index lists")
        return stored
