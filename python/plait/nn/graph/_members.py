"""What the modules held when a graph was traced, and what `build` assigned to them."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from plait import _C
from plait._tensor import Tensor
from plait.nn.modules.module import Module


class Members:
    """The parameters, buffers and children of some modules, as they are now."""

    def __init__(self, tops: Mapping[str, Module]) -> None:
        self._tops = dict(tops)
        self.modules: list[Module] = []
        self.paths: dict[int, str] = {}
        """By the module's id."""
        tensors: dict[int, tuple[str, Tensor]] = {}
        for prefix, top in tops.items():
            found = [
                pair for pair in top.named_modules(None, prefix) if id(pair[1]) not in self.paths
            ]
            for path, module in found:
                self.modules.append(module)
                self.paths[id(module)] = path
            for table in ("_parameters", "_buffers"):
                for path, module in found:
                    for name, tensor in vars(module)[table].items():
                        if tensor is not None and id(tensor) not in tensors:
                            tensors[id(tensor)] = f"{path}.{name}", tensor
        self.tensors = dict(tensors.values())
        """By name. A tied one comes once."""
        self._tables: list[dict[str, Any]] = [
            table
            for each in self.modules
            for table in (each._parameters, each._buffers, each._modules)
        ]
        self._held = [(table, *item) for table in self._tables for item in table.items()]

    def are_unchanged(self) -> bool:
        return all(table.get(name) is member for table, name, member in self._held)

    def are_all_of(self, tops: Mapping[str, Module]) -> bool:
        """Whether walking `tops` now would find the same."""
        return (
            list(tops.items()) == list(self._tops.items())
            and sum(map(len, self._tables)) == len(self._held)
            and self.are_unchanged()
        )

    def attributes(self) -> dict[str, Tensor]:
        """The tensors that the modules hold without having registered them."""
        return {
            f"{self.paths[id(module)]}.{name}": value
            for module in self.modules
            for name, value in vars(module).items()
            if isinstance(value, Tensor)
        }

    @contextmanager
    def replaced(self, others: Mapping[int, Tensor]) -> Iterator[None]:
        """Inside, the modules hold these in place of the tensors with those ids."""
        places = [place for place in self._held if id(place[2]) in others] if others else []
        for table, name, member in places:
            table[name] = others[id(member)]
        try:
            yield
        finally:
            for table, name, member in places:
                table[name] = member

    def snapshot(self) -> list[dict[str, Any]]:
        """The modules' plain attributes, for `put_back`."""
        return [vars(module).copy() for module in self.modules]

    def put_back(
        self, capture: _C.Capture, snapshot: list[dict[str, Any]]
    ) -> list[tuple[str, Tensor, Tensor]]:
        """Takes the tensors of a trace out of the modules, which could not use them afterwards.

        Returns the state that had been replaced, each between its name and its successor.
        """
        replaced = []
        for table, name, member in self._held:
            now = table.get(name)
            if now is not member and isinstance(now, Tensor):
                table[name] = member
                if member is not None:
                    replaced.append((name, member, now))
        for attributes, before in zip(map(vars, self.modules), snapshot, strict=True):
            pairs = map(operator.is_, attributes.values(), before.values())
            if len(attributes) == len(before) and all(pairs):
                continue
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
