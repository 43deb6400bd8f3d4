"""The Python values that a plan was traced with, which each call checks."""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from plait import _C, _device
from plait.nn.modules.module import Module

MISSING: Any = object()
TABLES = ("_parameters", "_buffers", "_modules")
_CONSTANTS = (
    *(type(None), bool, int, float, complex, str, bytes, range, enum.Enum, np.generic),
    *(_C.dtype, _C.placement, _C.sbp, _device.device),
)


def is_constant(value: Any) -> bool:
    """Whether it cannot change, and is as good as any equal value."""
    return issubclass(type(value), _CONSTANTS) or (
        isinstance(value, tuple) and all(map(is_constant, value))
    )


def is_same(old: Any, new: Any) -> bool:
    # 1 and True are equal, and so are 0.0 and -0.0, while NaN equals nothing.
    return old is new or (type(old) is type(new) and is_constant(old) and repr(old) == repr(new))


def contents_of(container: Any) -> Any:
    """What `has_contents` compares a list, a set, a dict or an array with."""
    if isinstance(container, np.ndarray):
        return container.shape, container.tobytes()
    if isinstance(container, dict):
        return [*itertools.chain.from_iterable(container.items())]
    return list(container)


def has_contents(container: Any, contents: Any) -> bool:
    now = contents_of(container)
    if isinstance(container, np.ndarray):
        return bool(now == contents)
    return len(now) == len(contents) and (
        all(map(operator.is_, contents, now)) or all(map(is_same, contents, now))
    )


class Change(NamedTuple):
    name: str
    may_come_back: bool
    """It is a flag or a number, so the plan may serve again."""
    float_place: tuple[int, str] | None = None
    """If a float has become another, the id of its dict and its key there."""


def _change(name: str, old: Any, new: Any, place: tuple[int, str] | None = None) -> Change:
    are_floats = isinstance(old, float) and isinstance(new, float)
    return Change(name, is_constant(old) and is_constant(new), place if are_floats else None)


class _Lookups:
    """Values that one C function finds, in columns, so that checking them runs no Python."""

    def __init__(self, find: Any) -> None:
        self._find = find
        self.names: list[str] = []
        self.holders: list[Any] = []
        self.keys: list[str] = []
        self.values: list[Any] = []

    def add(self, name: str, holder: Any, key: str, value: Any) -> None:
        self.names.append(name)
        self.holders.append(holder)
        self.keys.append(key)
        self.values.append(value)

    def _now(self) -> Iterator[Any]:
        return map(self._find, self.holders, self.keys, itertools.repeat(MISSING))

    def changes(self) -> Iterator[Change]:
        if all(map(operator.is_, self._now(), self.values)):
            return
        for index, (old, new) in enumerate(zip(self.values, self._now(), strict=True)):
            if is_same(old, new):
                self.values[index] = new
            else:
                place = id(self.holders[index]), self.keys[index]
                yield _change(self.names[index], old, new, place)


class Guards:
    """While none of these has changed, tracing `build` again would give the same plan."""

    def __init__(self) -> None:
        self.entries = _Lookups(dict.get)
        self.attributes = _Lookups(getattr)
        self.of_graph: dict[str, Any] = {}
        """Its attributes by name. A reference to its dict would be a cycle."""
        self.containers: list[tuple[str, Any, Any]] = []
        self._paths: list[str] = []
        self._tables: list[dict[str, Any]] = []
        self._members: list[Any] = []

    def add_module(self, path: str, module: Module) -> None:
        """Its parameters, buffers, children and hooks, as they are now."""
        attributes = object.__getattribute__(module, "__dict__")
        tables = [attributes[name] for name in TABLES]
        self._paths += [path] * len(tables)
        self._tables += tables
        self._members += _C.entries_of(tables)
        name, hooks = f"the hooks of {path}", attributes["_hooks"]
        self.entries.add(name, attributes, "_hooks", hooks)
        for listed in hooks.by_kind.values() if hooks is not None else []:
            self.containers.append((name, listed, contents_of(listed)))

    def _changed_members(self) -> Iterator[Change]:
        items = iter(self._members)
        for path, table in zip(self._paths, self._tables, strict=True):
            was = {}
            while (key := next(items)) is not table:
                was[key] = next(items)
            names = [key for key in was | table if was.get(key) is not table.get(key)]
            if names or list(was) != list(table):
                yield Change(".".join([path, *names[:1]]), False)

    def changes(self, of_graph: Mapping[str, Any]) -> list[Change]:
        """Empty if the plan holds. `of_graph` are the graph's attributes."""
        found = [*self.entries.changes(), *self.attributes.changes()]
        if not _C.have_entries(self._tables, self._members):
            found += self._changed_members()
        for key, old in self.of_graph.items():
            if not is_same(old, new := of_graph.get(key, MISSING)):
                found.append(_change(f"self.{key}", old, new, (id(of_graph), key)))
        for name, container, contents in self.containers:
            if not has_contents(container, contents):
                found.append(Change(name, False))
        return found
