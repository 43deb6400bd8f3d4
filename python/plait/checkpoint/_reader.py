"""Reading any block of a saved tensor from the pieces that it touches."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path

from plait import _C
from plait._io.loading import load_block, write_values
from plait._tensor import Tensor
from plait.checkpoint._index import CheckpointError, Piece, read_index
from plait.safetensors import StoredTensor, open_file
from plait.safetensors._checksums import Block
from plait.safetensors._format import DTYPES

# A map holds a file descriptor, and there is a shard for each rank that saved.
_MOST_OPEN_SHARDS = 256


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
        """Raises CheckpointError if a byte of the block is damaged or missing."""
        self.dtype_of(name)
        for piece, stored, common in self._sources(name, block):
            try:
                stored._verify(common.within(piece.offset), piece.checksums, self.index.chunk_bytes)
            except ValueError as error:
                raise CheckpointError(str(error)) from None

    def read(self, name: str) -> Tensor:
        """A local copy of a whole tensor, which `verify` has passed."""
        return self.fill(_C.empty(self.index.tensors[name].shape, self.dtype_of(name)), name)

    def fill(self, target: Tensor, name: str) -> Tensor:
        """Reads this rank's region, which `verify` has passed, straight into `target`."""

        def write(local: Tensor) -> None:
            region = Block(*_C.region_of(target))
            for piece, stored, common in self._sources(name, region):
                values = stored._mapped()[(*common.within(piece.offset).slices, ...)]
                write_values(local[(*common.within(region.offset).slices, ...)], values)

        load_block(target, write)
        return target

    def _sources(self, name: str, block: Block) -> Iterator[tuple[Piece, StoredTensor, Block]]:
        for piece in self.index.tensors[name].pieces:
            if (common := block.overlap(Block(piece.offset, piece.shape))) is not None:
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
