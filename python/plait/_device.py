"""Where a local tensor lives."""

from __future__ import annotations

import re
from typing import TypeAlias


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


def check_available(op: str, wanted: DeviceLike | None) -> None:
    """Raises unless this build can put tensors on that device."""
    if wanted is not None and wanted != "cpu" and device(wanted).type != "cpu":
        raise RuntimeError(f'{op}: this build of plait has no CUDA back end; use "cpu"')
