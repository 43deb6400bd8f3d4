"""Reads the arguments of `placement`."""

import math
import operator
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait import _C

_Parsed = tuple[str, list[int], tuple[int, ...]]
_LARGEST_RANK = 2**31 - 1


def _checked_type(device_type: object) -> str:
    if not isinstance(device_type, str) or device_type not in ("cpu", "cuda"):
        raise RuntimeError(f'placement: the type must be "cpu" or "cuda", but got {device_type!r}')
    return device_type


def _from_ranks(type: object, ranks: Any) -> _Parsed:
    device_type = _checked_type(type)
    try:
        mesh = np.asarray(ranks)
    except ValueError:
        raise RuntimeError(f"placement: the lists of ranks differ in length: {ranks!r}") from None
    if mesh.size and (mesh.dtype.kind not in "iu" or np.abs(mesh).max() > _LARGEST_RANK):
        raise RuntimeError(f"placement: ranks must be integers, in nested lists, but got {ranks!r}")
    return device_type, mesh.reshape(-1).tolist(), mesh.shape


def _rank_at(node: int, device: int) -> int:
    ranks = [rank for rank, machine in enumerate(_C.machines()) if machine == node]
    if 0 <= device < len(ranks):
        return ranks[device]
    return node * (_C.world_size() // _C.node_count()) + device


def _from_device_ids(
    device_type: object,
    device_ids: Mapping[int, int | Iterable[int]],
    hierarchy: Sequence[int] = (),
) -> _Parsed:
    warnings.warn(
        "placement(device_type, device_ids, hierarchy) is the old form; use placement(type, ranks)",
        stacklevel=3,
    )
    try:
        ranks = [
            _rank_at(operator.index(node), operator.index(device))
            for node, devices in device_ids.items()
            for device in (devices if isinstance(devices, Iterable) else [devices])
        ]
    except TypeError:
        raise RuntimeError(
            f"placement: device_ids must map integers to integers, but got {device_ids!r}"
        ) from None
    mesh = tuple(hierarchy or ()) or (len(ranks),)
    if math.prod(mesh) != len(ranks):
        raise RuntimeError(f"placement: {len(ranks)} devices do not fill the hierarchy {mesh}")
    return _from_ranks(device_type, np.reshape(ranks, mesh))


def parse(*args: Any, **kwargs: Any) -> _Parsed:
    """The device type, the ranks in a line, and the shape of the mesh."""
    if "device_ids" in kwargs or (len(args) > 1 and isinstance(args[1], Mapping)):
        return _from_device_ids(*args, **kwargs)
    try:
        return _from_ranks(*args, **kwargs)
    except TypeError:
        raise TypeError(
            'placement takes a type and ranks, as in placement("cpu", [0, 1])'
        ) from None


def as_array(ranks: list[int], mesh: tuple[int, ...]) -> NDArray[np.int64]:
    return np.array(ranks, np.int64).reshape(mesh)


def all_devices(device_type: str) -> _C.placement:
    """Every rank of the job, in a line."""
    if _checked_type(device_type) == "cuda":
        _C.check_gpu()
    return _C.placement(device_type, range(_C.world_size()))
