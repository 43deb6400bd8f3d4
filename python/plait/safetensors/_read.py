"""Reading by mapping, so that a rank touches only the part of a file that it needs."""

from __future__ import annotations

import dataclasses
import math
import mmap
import os
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait import _C
from plait._dtypes import NUMPY_TYPES
from plait._loading import load_into
from plait._ops.conversion import copy_of_array
from plait._tensor import Tensor
from plait.safetensors._format import DTYPES, is_text_table, parse_header, parse_object


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A tensor in a mapped file, none of which has been read yet."""

    path: Path
    name: str
    code: str
    """The file's name for the dtype, such as "F32"."""
    shape: tuple[int, ...]
    _file: mmap.mmap = dataclasses.field(repr=False)
    _start: int = dataclasses.field(repr=False)

    @property
    def dtype(self) -> _C.dtype:
        """Raises ValueError for a kind that plait lacks."""
        if self.code not in DTYPES:
            raise ValueError(f"{self.path}: {self.name!r} is {self.code}, which plait cannot hold")
        return DTYPES[self.code]

    def array(self) -> NDArray[Any]:
        """A read-only view of the file, which may be misaligned. BF16 comes as its int16 bits."""
        kind = NUMPY_TYPES.get(self.dtype, np.dtype(np.int16)).newbyteorder("<")
        values = np.frombuffer(self._file, kind, math.prod(self.shape), self._start)
        return values.reshape(self.shape)

    def reshape(self, shape: Sequence[int]) -> StoredTensor:
        """The same bytes under another shape."""
        if min(shape, default=0) < 0 or math.prod(shape) != math.prod(self.shape):
            raise self._misfit(shape)
        return dataclasses.replace(self, shape=tuple(shape))

    def load_into(self, target: Tensor) -> None:
        """Fills a tensor of any dtype and layout. Each rank reads its region; nothing is sent."""
        if tuple(target.shape) != self.shape:
            raise self._misfit(target.shape)
        if self.dtype is _C.dtype.bfloat16 and not _C.is_blank(target):
            offsets, sizes = _C.region_of(target)
            spans = (slice(first, first + n) for first, n in zip(offsets, sizes, strict=True))
            region: Any = (*spans, ...)
            bits = copy_of_array("load", self.array()[region], None)
            _C.load_region_(target.detach(), _C.reinterpret(bits, self.dtype))
        else:
            load_into(target, self.array())
        self.release()

    def release(self) -> None:
        """The pages stay in the system's cache, but no longer count as this process's memory."""
        self._file.madvise(mmap.MADV_DONTNEED)

    def tensor(self) -> Tensor:
        """A local copy of the whole value."""
        result = _C.empty(self.shape, self.dtype)
        self.load_into(result)
        return result

    def _misfit(self, wanted: Sequence[int]) -> ValueError:
        return ValueError(
            f"{self.path}: {self.name!r} has shape {list(self.shape)}, but {list(wanted)} is needed"
        )


class TensorFile(Mapping[str, StoredTensor]):
    """The tensors of a file, or of a set of shards, by name. A map ends with its last user."""

    def __init__(
        self, path: Path, tensors: dict[str, StoredTensor], metadata: dict[str, str]
    ) -> None:
        self.path, self.metadata = path, metadata
        self._tensors = tensors

    def __getitem__(self, name: str) -> StoredTensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def map_file(path: Path) -> mmap.mmap:
    """Raises ValueError for what is empty or is no regular file."""
    # Opening a pipe would wait for ever, so look first.
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    if status.st_size == 0:
        raise ValueError("it is empty")
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _map_copy(data: bytes) -> mmap.mmap:
    if not data:
        raise ValueError("it is empty")
    file = mmap.mmap(-1, len(data))
    file.write(data)
    return file


def open_file(path: str | os.PathLike[str]) -> TensorFile:
    """Maps a file and checks its header. A bad one is a ValueError that names it and the cause."""
    return _open(Path(path), lambda: map_file(Path(path)))


def open_bytes(data: bytes, name: str) -> TensorFile:
    """As `open_file`, for the contents of a file, which errors call `name`."""
    return _open(Path(name), lambda: _map_copy(data))


def _open(path: Path, make_map: Callable[[], mmap.mmap]) -> TensorFile:
    try:
        file = make_map()
        header = parse_header(file)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    tensors = {
        name: StoredTensor(path, name, code, shape, file, header.data_start + begin)
        for name, (code, shape, begin, _) in header.entries.items()
    }
    return TensorFile(path, tensors, header.metadata)


def _read_weight_map(path: Path) -> dict[str, str]:
    weight_map = parse_object(map_file(path)[:], "it").get("weight_map")
    if not is_text_table(weight_map):
        raise ValueError("it has no weight_map from tensor names to file names")
    for shard in dict.fromkeys(weight_map.values()):
        # An index comes from a stranger, and must not lead to a file outside its folder.
        if shard in ("", ".", "..") or not shard.isprintable() or "/" in shard or "\\" in shard:
            raise ValueError(f"the shard {shard!r} is not a plain file name")
        if not os.path.exists(path.with_name(shard)):
            raise ValueError(f"the shard {shard!r} is missing")
    return weight_map


def open_index(path: str | os.PathLike[str]) -> TensorFile:
    """Maps the shards that a `model.safetensors.index.json` lists, as if they were one file."""
    path = Path(path)
    try:
        weight_map = _read_weight_map(path)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    shards = {name: open_file(path.with_name(name)) for name in sorted({*weight_map.values()})}
    for name, shard in weight_map.items():
        if name not in shards[shard]:
            raise ValueError(f"{path}: it lists {name!r} in {shard}, which lacks that tensor")
    metadata: dict[str, str] = {}
    for shard, file in shards.items():
        metadata |= file.metadata
        for name in file:
            if weight_map.get(name) != shard:
                raise ValueError(f"{path}: {shard} holds {name!r}, which is not listed in it")
    tensors = {name: shards[shard][name] for name, shard in weight_map.items()}
    return TensorFile(path, tensors, metadata)


def load_file(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Every tensor of a file, as a local copy."""
    return {name: stored.tensor() for name, stored in open_file(path).items()}
