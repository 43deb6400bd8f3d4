"""From a checkpoint to one safetensors file of whole tensors."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from pathlib import Path

from plait._io import durable, json_tree
from plait.checkpoint._folder import is_own
from plait.checkpoint._index import CheckpointError
from plait.checkpoint._reader import Reader
from plait.safetensors import open_file
from plait.safetensors._checksums import METADATA, Block, ChecksummedHeader
from plait.safetensors._format import lay_out
from plait.safetensors._write import bytes_of


def _tensors_in(
    node: json_tree.Node, path: json_tree.Path, suffix: str
) -> Iterator[tuple[str, str]]:
    """Each name that leads to a tensor, with the name that it is stored under; ties have two."""
    match json_tree.kind_of(node):
        case "tensor":
            yield json_tree.dotted(path) + suffix, node["name"]
        case "object":
            yield from _tensors_in(node["items"][0], path, suffix)
        case "by_rank":
            for rank, item in enumerate(node["items"]):
                yield from _tensors_in(item, path, f"@rank{rank}")
        case _:
            for key, item in json_tree.members_of(node).items():
                yield from _tensors_in(item, (*path, key), suffix)


def _chosen(reader: Reader, key: str | None) -> dict[str, str]:
    found = list(_tensors_in(reader.index.state, (), ""))
    if key is not None:
        keys = sorted({name.partition(".")[0] for name, _ in found})
        found = [
            (name.removeprefix(f"{key}."), stored)
            for name, stored in found
            if name == key or name.startswith(f"{key}.")
        ]
        if not found:
            raise CheckpointError(f"{reader.folder}: it has no tensors under {key!r}, only {keys}")
    names: dict[str, str] = {}
    for name, stored in found:
        names[json_tree.unused_name(name, names)] = stored
    return names


def _check_replaceable(out: Path) -> None:
    if is_own(os.path.basename(os.path.realpath(out))):
        raise FileExistsError(
            errno.EEXIST, "This name belongs to a checkpoint's own file", str(out)
        )
    if out.is_file() and out.stat().st_size:
        try:
            open_file(out, verify=False)
        except ValueError:
            cause = "It exists and is not a safetensors file, so it is not replaced"
            raise FileExistsError(errno.EEXIST, cause, str(out)) from None


def export(
    path: str | os.PathLike[str], out: str | os.PathLike[str], *, key: str | None = None
) -> list[str]:
    """Writes a checkpoint's tensors whole, one at a time, and returns their names.

    With `key`, such as "model", it writes only those under that key and leaves it out of the names.
    It needs no job: one process calls it.

    Names are paths such as `model.wte.weight`. An existing file is replaced only if it is a
    safetensors file.
    """
    reader = Reader(Path(path))
    names = _chosen(reader, key)
    _check_replaceable(Path(out))
    saved = {name: reader.index.tensors[stored] for name, stored in names.items()}
    for stored in names.values():
        reader.dtype_of(stored)
    entries = lay_out({name: (each.dtype, each.shape) for name, each in saved.items()})
    header = ChecksummedHeader(entries, METADATA)

    def contents() -> Iterator[bytes | memoryview]:
        yield header.format()
        for name in entries:
            reader.verify(names[name], Block.whole(saved[name].shape))
            yield header.add(name, bytes_of(reader.read(names[name]), 0))

    durable.write_atomically(Path(out), contents(), None, header.format)
    return list(names)
