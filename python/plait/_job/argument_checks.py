"""Raising one rank's bad argument on all, in calls too frequent for the steps of `collectives`.

That module is imported only after a failure, since `import plait` does without its JSON.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NoReturn

from plait import _C


def raise_on_all(failure: Exception | None, op: str, ranks: Sequence[int] = ()) -> NoReturn:
    """For `ranks`, or all, once a handshake has shown them that one has a `failure`."""
    from plait._job import collectives

    collectives.raise_known(failure, op, ranks)


@contextlib.contextmanager
def checked_on_all(op: str) -> Iterator[None]:
    """The block checks arguments and sends nothing. If it raises on any rank, all raise."""
    try:
        yield
    except Exception as error:
        _C.is_true_on_any_rank(op, op, True)
        raise_on_all(error, op)
    if _C.is_true_on_any_rank(op, op, False):
        raise_on_all(None, op)
