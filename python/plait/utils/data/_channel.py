"""Objects of any size between a rank and its worker, with no wait for the reader.

A message is a file in memory, and only its descriptor goes through the socket. So a worker goes on
to its next batch, the size of /dev/shm is no limit, and a crash leaves nothing behind.
"""

from __future__ import annotations

import pickle
import socket
from typing import Any

from plait import _C
from plait._ops.conversion import from_numpy
from plait._tensor import Tensor


def _without_values(shape: tuple[int, ...], dtype: str) -> Tensor:
    """A dry run's batch."""
    batch = _C.empty(shape, _C.dtype[dtype])
    _C.make_fake(batch)
    return batch


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A plain tensor stays on the memory that it is read into."""
        is_plain = type(value) is Tensor and value.is_local and value.is_cpu
        if isinstance(value, Tensor) and value.is_local and _C.is_fake(value):
            return _without_values, (tuple(value.shape), value.dtype.name)
        if not is_plain or value.requires_grad or value.dtype is _C.dtype.bfloat16:
            return NotImplemented
        array = value.numpy()
        return from_numpy, (array if array.flags.writeable else array.copy(),)


def send(link: socket.socket, message: object) -> None:
    with open(_C.memory_file(), "wb") as file:
        _Pickler(file, protocol=5).dump(message)
        file.flush()
        socket.send_fds(link, [b"."], [file.fileno()])


def receive(link: socket.socket) -> Any:
    """Raises EOFError or ConnectionError if the other end is gone."""
    data, descriptors, _, _ = socket.recv_fds(link, 1, 1)
    if not data:
        raise EOFError
    if not descriptors:
        raise RuntimeError("DataLoader: the process has too many open files; raise `ulimit -n`")
    with open(descriptors[0], "rb") as file:
        file.seek(0)
        return pickle.load(file)
