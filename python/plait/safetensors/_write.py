"""Writing one whole tensor at a time, into a file that appears only when it is complete."""

from __future__ import annotations

import errno
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from plait import _C, _dry_run
from plait._durable import write_atomically
from plait._ops.layouts import BROADCAST
from plait._tensor import Tensor
from plait.safetensors._format import CODES, METADATA, Entry, format_header, is_text_table, lay_out


def arrange(tensors: Mapping[str, Tensor], shapes: Mapping[str, Sequence[int]]) -> dict[str, Entry]:
    """Where each tensor is to lie in the file, under its own shape or the one in `shapes`."""
    for name, tensor in tensors.items():
        if not isinstance(name, str) or name == METADATA:
            raise ValueError(f"save_file: {name!r} cannot be the name of a tensor")
        if not isinstance(tensor, Tensor):
            raise TypeError(f"save_file: {name!r} is a {type(tensor).__name__}, not a tensor")
    types = {}
    for name, tensor in tensors.items():
        shape = tuple(shapes.get(name, tensor.shape))
        if min(shape, default=0) < 0 or math.prod(shape) != tensor.numel():
            raise ValueError(f"save_file: {name!r} of {tuple(tensor.shape)} cannot become {shape}")
        types[name] = CODES[tensor.dtype], shape
    return lay_out(types)


def bytes_of(tensor: Tensor, writer: int) -> NDArray[np.uint8]:
    """The whole value on the writer, and nothing of a global tensor on the other ranks."""
    whole = tensor.detach()
    if whole.is_global:
        whole = _C.global_to_global(whole, _C.placement("cpu", [writer]), BROADCAST, None, False)
        if _C.rank() != writer:
            return np.empty(0, np.uint8)
        whole = _C.to_local(whole, False)
    if whole.dtype is _C.dtype.bfloat16:
        whole = _C.reinterpret(whole, _C.dtype.int16)
    values = _C.to_array(_C.to_device(whole, False))
    return np.ascontiguousarray(values, values.dtype.newbyteorder("<")).ravel().view(np.uint8)


def save_file(
    tensors: Mapping[str, Tensor],
    path: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    writer: int = 0,
) -> None:
    """Writes whole values. If it fails, what was at `path` stays as it was.

    If all tensors are local, every caller writes. Otherwise all ranks of the job must call: the
    rank `writer` gathers one tensor at a time and writes, and every rank returns once the file is
    there, or raises the writer's OSError. A tensor named in `shapes` is stored under that shape,
    which saves the gather that reshaping a split tensor may need.
    """
    if metadata is not None and not is_text_table(metadata):
        raise TypeError("save_file: metadata must map strings to strings")
    if _dry_run.skips_saving(path):
        return
    entries = arrange(tensors, shapes or {})
    header = format_header(entries, metadata)
    is_collective = any(tensor.is_global for tensor in tensors.values())
    if is_collective and not 0 <= writer < _C.world_size():
        raise ValueError(f"save_file: the writer {writer} is not among {_C.world_size()} ranks")

    pieces = (bytes_of(tensors[name], writer).data for name in entries)
    failure = 0
    if not is_collective or _C.rank() == writer:
        try:
            write_atomically(Path(path), itertools.chain([header], pieces))
        except OSError as error:
            failure = error.errno or errno.EIO
    if is_collective:
        # A writer that has failed still receives the rest, so that no rank is left waiting.
        for _ in pieces:
            pass
        outcome = _C.from_array(np.array([failure]))
        _C.all_reduce([outcome])
        failure = outcome.item()
    if failure:
        raise OSError(failure, os.strerror(failure), os.fspath(path))
