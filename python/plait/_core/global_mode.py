"""A scope in which new tensors are global by default."""

from __future__ import annotations

import contextvars
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from plait import _C
from plait._core.placement import Sbps, sbps_of


class GlobalMode(NamedTuple):
    """The layout that creation ops use when they are given none."""

    is_enabled: bool = False
    placement: _C.placement | None = None
    sbp: tuple[_C.sbp, ...] | None = None


_DISABLED = GlobalMode()
_current = contextvars.ContextVar("global_mode", default=_DISABLED)


def current_global_mode() -> GlobalMode:
    """The innermost `global_mode` in force."""
    return _current.get()


def _checked(enabled: bool, placement: _C.placement | None, sbp: Sbps | None) -> GlobalMode:
    if not enabled:
        return _DISABLED
    if not isinstance(placement, _C.placement) or sbp is None:
        raise RuntimeError("global_mode: enabling it needs a placement and an sbp")
    sbps = sbps_of("global_mode", sbp)
    if len(sbps) != placement.ranks.ndim:
        raise RuntimeError(f"global_mode: {placement} needs an SBP for each axis, but got {sbp}")
    return GlobalMode(True, placement, sbps)


@contextmanager
def global_mode(
    enabled: bool, placement: _C.placement | None = None, sbp: Sbps | None = None
) -> Iterator[None]:
    """Makes creation ops global by default, within a `with` block or a decorated function."""
    token = _current.set(_checked(enabled, placement, sbp))
    try:
        yield
    finally:
        _current.reset(token)
