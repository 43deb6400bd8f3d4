"""Messages of any length between two ranks, for the library's own use."""

import numpy as np

from plait import _C


def send_bytes(op: str, data: bytes, peer: int) -> None:
    """`op` is the user's call, which a report names."""
    _C.send(_C.from_array(np.frombuffer(data, np.uint8)), peer, True, op)


def receive_bytes(op: str, peer: int) -> bytes:
    return _C.to_array(_C.receive(peer, None, True, op)).tobytes()
