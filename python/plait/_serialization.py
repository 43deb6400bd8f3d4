"""`save` and `load`: a nest of tensors and plain values as one safetensors file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from plait import _C, _dry_run, _nests, _together
from plait._device import DeviceLike, is_gpu
from plait._durable import write_atomically
from plait._ops.layouts import BROADCAST
from plait._tensor import Tensor
from plait.comm._collectives import check_rank
from plait.safetensors._format import format_header
from plait.safetensors._read import TensorFile, open_bytes, open_file
from plait.safetensors._write import arrange, bytes_of

File: TypeAlias = str | os.PathLike[str] | IO[bytes]

VERSION = 1
_VERSION_KEY, _STRUCTURE_KEY = "plait.version", "plait.structure"
_CHECKSUM_KEY = "plait.checksum"
# A file with a graph's plan goes into service unseen, so all of it is checksummed.
_PLAN_MARK = '"exe_plan"'
# transformers refuses a file whose metadata does not name a framework's conventions.
METADATA = {"format": "pt", _VERSION_KEY: str(VERSION)}


def _flatten(obj: Any, is_global: bool) -> tuple[dict[str, Tensor], str]:
    tensors: dict[str, Tensor] = {}

    def take_tensor(value: Any, path: _nests.Path) -> _nests.Node | None:
        if not isinstance(value, Tensor):
            return None
        name = _nests.unused_name(_nests.dotted(path) if path else "tensor", tensors)
        if value.is_global and not is_global:
            raise AssertionError(
                f"save: {name!r} is global; give global_dst_rank, or use plait.checkpoint.save"
            )
        if value.is_local and is_global:
            raise AssertionError(f"save: {name!r} is local, but global_dst_rank needs global ones")
        tensors[name] = value
        return {"kind": "tensor", "name": name}

    return tensors, _nests.to_text(_nests.encode(obj, take_tensor))


def _checksum(structure: str, tensors: Iterable[tuple[str, NDArray[Any]]]) -> str:
    sums = sorted((name, _C.checksum(data.reshape(-1).view(np.uint8))) for name, data in tensors)
    return _C.checksum(np.frombuffer(_nests.to_text([structure, sums]).encode(), np.uint8))


def _write(file: File, chunks: Iterator[bytes | memoryview]) -> None:
    if isinstance(file, str | os.PathLike):
        return write_atomically(Path(file), chunks)
    if not hasattr(file, "write"):
        raise TypeError(f"save: expected a path or a binary file, not a {type(file).__name__}")
    for chunk in chunks:
        # A file without a buffer may take only a part.
        rest = memoryview(chunk)
        while rest:
            written: int | None = file.write(rest)
            rest = rest[len(rest) if written is None else written :]


def save(obj: Any, path_or_buffer: File, global_dst_rank: int | None = None) -> None:
    """Writes nested dicts, lists and tuples of tensors and plain values. Nothing is pickled.

    Without `global_dst_rank` the tensors must be local, and every caller writes. With it they must
    be global: all ranks call, and that one writes whole values. If it fails, what was at the path
    stays as it was. A flat dict of tensors makes a file that other libraries load.
    """
    if isinstance(path_or_buffer, str | os.PathLike) and _dry_run.skips_saving(path_or_buffer):
        return

    def prepare() -> tuple[bytes, list[Tensor]]:
        tensors, structure = _flatten(obj, global_dst_rank is not None)
        entries = arrange(tensors, {})
        metadata = METADATA | {_STRUCTURE_KEY: structure}
        if global_dst_rank is None and _PLAN_MARK in structure:
            contents = ((name, bytes_of(tensor, 0)) for name, tensor in tensors.items())
            metadata[_CHECKSUM_KEY] = _checksum(structure, contents)
        header = format_header(entries, metadata)
        return header, [tensors[name] for name in entries]

    def contents(header: bytes, tensors: list[Tensor]) -> Iterator[bytes | memoryview]:
        yield header
        for tensor in tensors:
            yield bytes_of(tensor, global_dst_rank or 0).data

    if global_dst_rank is None:
        return _write(path_or_buffer, contents(*prepare()))
    check_rank("save: global_dst_rank", global_dst_rank)
    chunks = contents(*_together.on_all(prepare))

    def take_part() -> None:
        try:
            if _C.rank() == global_dst_rank:
                _write(path_or_buffer, chunks)
        except Exception:
            _exhaust(chunks)  # The others are still sending.
            raise
        _exhaust(chunks)

    _together.on_all(take_part)


def _exhaust(chunks: Iterator[object]) -> None:
    for _ in chunks:
        pass


def _open(file: File) -> TensorFile:
    if isinstance(file, str | os.PathLike):
        if os.path.isdir(file):
            raise ValueError(f"{file}: it is a folder; a checkpoint needs plait.checkpoint.load")
        return open_file(file)
    if not hasattr(file, "read"):
        raise TypeError(f"load: expected a path or a binary file, not a {type(file).__name__}")
    return open_bytes(file.read(), str(getattr(file, "name", "the buffer")))


def _arrays_in(stored: TensorFile) -> Iterator[tuple[str, NDArray[Any]]]:
    for name, each in stored.items():
        yield name, each.array()
        each.release()


def _read(file: File) -> tuple[_nests.Node, dict[str, Tensor]]:
    stored = _open(file)
    version = stored.metadata.get(_VERSION_KEY, str(VERSION))
    if version != str(VERSION):
        raise ValueError(
            f"{stored.path}: it has format version {version:.20}, and this plait reads up to "
            f"{VERSION}; upgrade plait"
        )
    checksum, text = stored.metadata.get(_CHECKSUM_KEY), stored.metadata.get(_STRUCTURE_KEY, "")
    if checksum is not None and checksum != _checksum(text, _arrays_in(stored)):
        raise ValueError(f"{stored.path}: it is damaged: its checksum does not match")
    if _STRUCTURE_KEY in stored.metadata:
        try:
            structure = _nests.from_text(stored.metadata[_STRUCTURE_KEY], stored)
        except ValueError as error:
            raise ValueError(f"{stored.path}: {error}") from None
        # Another tool may add tensors and keep the metadata; they must not vanish without a word.
        named = {
            each["name"] for each in _nests.walk(structure) if _nests.kind_of(each) == "tensor"
        }
        if extra := sorted(stored.keys() - named):
            raise ValueError(
                f"{stored.path}: its structure has no place for {extra[0]!r}; "
                "plait.safetensors.load_file reads the tensors alone"
            )
    else:
        items = [{"kind": "tensor", "name": name} for name in stored]
        structure = {"kind": "dict", "keys": list(stored), "items": items}
    return structure, {name: each.tensor() for name, each in stored.items()}


def _mover(location: DeviceLike | _C.placement | None) -> Callable[[Tensor], Tensor]:
    if location is None:
        return lambda tensor: tensor
    if not isinstance(location, _C.placement):
        is_cuda = is_gpu("load", location)
        return lambda tensor: _C.to_device(_C.whole_value(tensor), is_cuda)
    whole = [BROADCAST] * location.ranks.ndim
    return lambda tensor: (
        _C.global_to_global(tensor, location, whole, None, False)
        if tensor.is_global
        else _C.from_whole(tensor, location, whole)
    )


def load(
    path: File,
    global_src_rank: int | None = None,
    map_location: DeviceLike | _C.placement | None = None,
) -> Any:
    """What `save` wrote, or the dict of tensors in any other safetensors file. It runs no code.

    The tensors are local. With `global_src_rank` all ranks call, only that one reads, and they are
    broadcast tensors on that rank. A `map_location` that is a placement makes them broadcast there,
    and one that is a device makes them local.
    """
    move = _mover(map_location)
    if global_src_rank is None:
        structure, tensors = _read(path)
        return _nests.decode(structure, lambda name: move(tensors[name]))

    check_rank("load: global_src_rank", global_src_rank)
    structure, tensors = _together.on_one(lambda: _read(path), global_src_rank) or (None, {})
    source = _C.placement("cpu", [global_src_rank])
    return _nests.decode(
        _together.share(structure, global_src_rank),
        lambda name: move(_C.local_to_global(tensors.get(name), source, BROADCAST, True, False)),
    )
