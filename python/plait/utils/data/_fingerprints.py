"""A few numbers for each field of some samples, by which ranks compare their datasets."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from plait._ops.dlpack import is_foreign, values_of
from plait._tensor import Tensor
from plait.utils.data._treespec import members_of

# By a field's path: a checksum of all but its floats, a weighted sum of those, and their norm.
Fingerprint: TypeAlias = dict[str, tuple[int, float, float]]

_MOST_ELEMENTS = 1 << 16
_MOST_FIELDS_OF_A_LIST = 8
_MOST_DEPTH = 8
# Machines with other instruction sets round differently, and still have the same data.
_ROUNDING = 1e-6


def _fields(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, bytes | NDArray[Any]]]:
    """An object of an unknown class has none, as its text or its pickle may hold an address."""
    if is_foreign(value):
        with contextlib.suppress(BufferError, RuntimeError, TypeError):
            value = values_of(value)
    if isinstance(value, Tensor):
        if value.is_local:
            yield path, value.numpy()
    elif isinstance(value, np.ndarray | np.generic | float):
        yield path, np.asarray(value)
    elif value is None or isinstance(value, str | bytes | int | os.PathLike):
        yield path, ascii(os.fspath(value) if isinstance(value, os.PathLike) else value).encode()
    elif depth == _MOST_DEPTH:
        return
    elif isinstance(value, list | tuple) and len(value) > _MOST_FIELDS_OF_A_LIST:
        kinds = set(map(type, value))
        if kinds <= {int, str, bool}:
            yield path, ascii(value).encode()
        elif kinds == {float}:
            yield path, np.array(value)
        else:
            for each in value:
                yield from _fields(each, f"{path}[:]", depth + 1)
    elif found := members_of(value):
        for key, each in found[1].items():
            if isinstance(key, str | int):
                yield from _fields(each, f"{path}[{key!r}]", depth + 1)
    elif hasattr(value, "__array_interface__"):  # as PIL's images do
        yield path, np.asarray(value)


@functools.cache
def _weights() -> NDArray[np.float64]:
    return np.sin(np.arange(1, _MOST_ELEMENTS + 1, dtype=np.float64) ** 2)


def _summary(floats: list[NDArray[Any]]) -> tuple[float, float]:
    if not floats:
        return 0.0, 0.0
    values = np.nan_to_num(np.concatenate(floats, dtype=np.float64), False, 0, 1, -1)
    values.clip(-1e100, 1e100, out=values)
    weighted = np.einsum("i,i", values, np.resize(_weights()[: len(values)], len(values)))
    return float(weighted), float(np.einsum("i,i", values, values) ** 0.5)


def fingerprint_of(samples: Sequence[Any]) -> Fingerprint:
    """Of a large array it takes evenly spaced elements, which bounds the cost."""
    checksums: dict[str, int] = collections.defaultdict(int)
    floats = collections.defaultdict(list)
    for sample in samples:
        for path, field in _fields(sample, "sample"):
            if isinstance(field, bytes):
                checksums[path] = zlib.crc32(field, checksums[path])
                continue
            checksums[path] = zlib.crc32(str(field.shape).encode(), checksums[path])
            step = field.size // _MOST_ELEMENTS | 1
            some = field.reshape(-1) if step == 1 else field.flat[::step]
            if field.dtype.kind == "f":
                floats[path].append(some)
            elif field.dtype.kind in "biuSU":
                checksums[path] = zlib.crc32(some.tobytes(), checksums[path])
    return {path: (checksum, *_summary(floats[path])) for path, checksum in checksums.items()}


def fields_that_differ(first: Fingerprint, second: Fingerprint) -> set[str]:
    def agree(path: str) -> bool:
        (checksum, weighted, norm), other = first[path], second[path]
        gap = max(abs(weighted - other[1]), abs(norm - other[2]))
        return checksum == other[0] and gap <= _ROUNDING * norm

    common = first.keys() & second.keys()
    return (first.keys() ^ second.keys()) | {path for path in common if not agree(path)}
