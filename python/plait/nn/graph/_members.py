"""What the modules held when a graph was traced, and what `build` assigned to them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from plait import _C
from plait._tensor import Tensor
from plait.nn.modules.module import Module


def _tables_in(entries: list[Any], tables: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Copies of the tables as they were when `_C.entries_of` gave `entries`."""
    items = iter(entries)
    for table in tables:
        copy = {}
        while (key := next(items)) is not table:
            copy[key] = next(items)
        yield copy


class Members:
    """The parameters, buffers and children of some modules, as they are now.

    Its checks run for each call and each compile, so they leave their loops to C.
    """

    def __init__(self, tops: Mapping[str, Module]) -> None:
        self._tops = dict(tops)
        modules, self._paths, tensors, self._tables = _C.walk_modules(self._tops)
        self.modules: list[Module] = modules
        self.tensors = tensors
        """By name. A tied one comes once."""
        self._held = _C.entries_of(self._tables)

    @functools.cached_property
    def paths(self) -> dict[int, str]:
        """By the module's id. Only a trace needs them, so a loaded graph never makes this."""
        return dict(zip(map(id, self.modules), self._paths, strict=True))

    @functools.cached_property
    def _attributes(self) -> list[dict[str, Any]]:
        return list(map(vars, self.modules))

    def are_unchanged(self) -> bool:
        """Whether each is still in its place, whatever has been added."""
        return _C.have_entries(self._tables, self._held) or all(
            table.get(name) is member for table, name, member in self._entries()
        )

    def are_all_of(self, tops: Mapping[str, Module]) -> bool:
        """Whether walking `tops` now would find the same."""
        are_same_tops = list(tops.items()) == list(self._tops.items())
        return are_same_tops and _C.have_entries(self._tables, self._held)

    def _entries(self) -> Iterator[tuple[dict[str, Any], str, Any]]:
        for table, was in zip(self._tables, _tables_in(self._held, self._tables), strict=True):
            yield from ((table, name, member) for name, member in was.items())

    def attributes(self) -> dict[str, Tensor]:
        """The tensors that the modules hold without having registered them."""
        if not _C.hold_tensors(self._attributes):
            return {}
        return {
            f"{self.paths[id(module)]}.{name}": value
            for module in self.modules
            for name, value in vars(module).items()
            if isinstance(value, Tensor)
        }

    @contextmanager
    def replaced(self, others: Mapping[int, Tensor]) -> Iterator[None]:
        """Inside, the modules hold these in place of the tensors with those ids."""
        entries = [entry for entry in self._entries() if id(entry[2]) in others] if others else []
        for table, name, member in entries:
            table[name] = others[id(member)]
        try:
            yield
        finally:
            for table, name, member in entries:
                table[name] = member

    def snapshot(self) -> list[Any]:
        """The modules' plain attributes, for `put_back`."""
        return _C.entries_of(self._attributes)

    def put_back(
        self, capture: _C.Capture, snapshot: list[Any]
    ) -> list[tuple[str, Tensor, Tensor]]:
        """Takes the tensors of a trace out of the modules, which could not use them afterwards.

        Returns the state that had been replaced, each between its name and its successor.
        """
        replaced: list[tuple[str, Tensor, Tensor]] = []
        for table, name, member in () if self.are_unchanged() else self._entries():
            now = table.get(name)
            if now is not member and isinstance(now, Tensor):
                table[name] = member
                if member is not None:
                    replaced.append((name, member, now))
        if _C.have_entries(self._attributes, snapshot):
            return replaced
        earlier = _tables_in(snapshot, self._attributes)
        for attributes, before in zip(self._attributes, earlier, strict=True):
            for name, now in list(attributes.items()):
                old = before.get(name)
                if now is old or not isinstance(now, Tensor) or not capture.has_made(now):
                    continue
                attributes[name] = old
                if name not in before:
                    del attributes[name]
                # A plain attribute is state only if it was read too; if not, it is a cache.
                if isinstance(old, Tensor) and capture.has_met(old):
                    replaced.append((name, old, now))
        return replaced


def write_back(replaced: list[tuple[str, Tensor, Tensor]]) -> None:
    """Makes each assignment a write to the old memory, which is where the next call reads."""
    for name, old, new in replaced:
        if new.shape != old.shape:
            raise RuntimeError(
                f"the build of the graph called at {_C.user_line()} gives {name} the shape "
                f"{tuple(new.shape)} in place of {tuple(old.shape)}, but a graph's state keeps its "
                "shape; return the new tensor, and pass it to the next call"
            )
    # One may have been assigned another's old value.
    values = [new.clone() for _, _, new in replaced]
    for (_, old, _), value in zip(replaced, values, strict=True):
        old.detach().copy_(value)
