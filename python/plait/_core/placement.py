"""Reads and checks the arguments that give a placement or SBPs."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from plait import _C

Sbps: TypeAlias = _C.sbp | Sequence[_C.sbp]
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


def parse(*args: Any, **kwargs: Any) -> _Parsed:
    """The device type, the ranks in a line, and the shape of the mesh."""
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


def check_placement(op: str, placement: object) -> None:
    """Raises TypeError unless it is one."""
    if not isinstance(placement, _C.placement):
        raise TypeError(f"{op}: placement must be a plait.placement, but got {placement!r}")


def sbps_of(op: str, sbp: Sbps, what: str = "sbp") -> tuple[_C.sbp, ...]:
    """One SBP, or a list of them, as a tuple."""
    if isinstance(sbp, _C.sbp):
        return (sbp,)
    if not isinstance(sbp, list | tuple) or not all(isinstance(each, _C.sbp) for each in sbp):
        raise TypeError(f"{op}: {what} must be an SBP or a list of them, but got {sbp!r}")
    return tuple(sbp)
