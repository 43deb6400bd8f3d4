"""Where a local tensor lives."""

from __future__ import annotations

import re
from typing import TypeAlias

from plait import _C


class device:
    """A device type, "cpu" or "cuda", and an optional index, as in `device("cuda:1")`."""

    __slots__ = ("index", "type")
    type: str
    index: int | None

    def __init__(self, type: str | int | device, index: int | None = None) -> None:
        if isinstance(type, int):
            type = f"cuda:{type}"
        if not isinstance(type, str | device):
            raise TypeError(f'device: expected a name such as "cpu", not {type!r}')
        parts = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", str(type))
        if parts is None:
            raise RuntimeError(f'device: {type!r} is no device; use "cpu", "cuda" or "cuda:N"')
        if index is not None and (parts[2] is not None or index < 0):
            raise RuntimeError(f"device: give one index that is not negative: {type!r}, {index}")
        self.type = parts[1]
        self.index = index if parts[2] is None else int(parts[2])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, device):
            return NotImplemented
        # A process has one CPU device, whatever index it is asked for by.
        return self.type == other.type and (self.type == "cpu" or self.index == other.index)

    def __hash__(self) -> int:
        return hash(self.type)

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        index = "" if self.index is None else f", index={self.index}"
        return f"device(type={self.type!r}{index})"


DeviceLike: TypeAlias = str | int | device
CPU = device("cpu")


def is_gpu(op: str, wanted: DeviceLike | None) -> bool:
    """Whether `wanted` is this rank's GPU, not the CPU. It raises for any other device."""
    if wanted is None or wanted == "cpu" or (asked := device(wanted)).type == "cpu":
        return False
    _C.check_gpu()
    # Ranks that share a GPU may each call it by their local rank.
    if asked.index is not None and asked.index not in (_C.gpu_index(), _C.local_rank()):
        raise RuntimeError(
            f"{op}: rank {_C.rank()} uses cuda:{_C.gpu_index()}, not {asked}; a rank has one GPU, "
            "which CUDA_VISIBLE_DEVICES can choose"
        )
    return True


def check_available(op: str, wanted: DeviceLike | None) -> None:
    """Raises unless this rank can put tensors on that device."""
    is_gpu(op, wanted)


class _Default:
    is_cuda = False


def set_default_device(device: DeviceLike | None) -> None:
    """Where constructors put a local tensor when they are given no device. None is the CPU."""
    _Default.is_cuda = is_gpu("set_default_device", device)


def get_default_device() -> device:
    """The device of `set_default_device`."""
    return device("cuda", _C.gpu_index()) if _Default.is_cuda else CPU


def is_gpu_or_default(op: str, wanted: DeviceLike | None) -> bool:
    """As `is_gpu`, where None stands for the default device."""
    return _Default.is_cuda if wanted is None else is_gpu(op, wanted)
