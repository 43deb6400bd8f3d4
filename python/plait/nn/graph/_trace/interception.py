"""Lets a trace see the attributes that its thread reads and writes.

A class gets these methods only while a graph is traced, so eager code pays nothing for them.
"""

from __future__ import annotations

import collections
import sys
from typing import Any

from plait._core import tracing

_METHODS = ("__getattribute__", "__setattr__")
_users: collections.Counter[type] = collections.Counter()
_own_methods: dict[type, dict[str, Any]] = {}


def _install(kind: type) -> None:
    get_plainly, set_plainly = (getattr(kind, name) for name in _METHODS)

    def get(self: Any, name: str) -> Any:
        tracer = tracing.state.tracer
        if tracer is None:
            return get_plainly(self, name)
        return tracer.reads.get(self, name, get_plainly, sys._getframe(1))

    def set_(self: Any, name: str, value: Any) -> None:
        tracer = tracing.state.tracer
        if tracer is None or not tracer.reads.is_recording:
            set_plainly(self, name, value)
        else:
            tracer.reads.set(self, name, value, set_plainly)

    _own_methods[kind] = {name: vars(kind)[name] for name in _METHODS if name in vars(kind)}
    for name, method in zip(_METHODS, (get, set_), strict=True):
        type.__setattr__(kind, name, method)


def start(kind: type) -> None:
    if not _users[kind]:
        _install(kind)
    _users[kind] += 1


def stop(kind: type) -> None:
    _users[kind] -= 1
    if _users[kind]:
        return
    del _users[kind]
    own = _own_methods.pop(kind)
    for name in _METHODS:
        if name in own:
            type.__setattr__(kind, name, own[name])
        else:
            type.__delattr__(kind, name)
