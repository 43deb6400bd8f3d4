"""The modules of a graph and their tensors, by name."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from plait import _C
from plait._tensor import Tensor
from plait.nn.modules.module import Module


class ModuleTree:
    """The parameters, buffers and children of some modules, as they are now."""

    def __init__(self, tops: Mapping[str, Module]) -> None:
        self._tops = dict(tops)
        modules, self._paths, tensors, self._tables = _C.walk_modules(self._tops)
        self.modules: list[Module] = modules
        self.tensors = tensors
        """By name. A tied one comes once."""
        self._held = _C.entries_of(self._tables)

    @functools.cached_property
    def paths(self) -> dict[int, str]:
        """By the module's id."""
        return dict(zip(map(id, self.modules), self._paths, strict=True))

    def are_all_of(self, tops: Mapping[str, Module]) -> bool:
        """Whether walking `tops` now would find the same."""
        are_same_tops = list(tops.items()) == list(self._tops.items())
        return are_same_tops and _C.have_entries(self._tables, self._held)

    def attributes(self) -> dict[str, Tensor]:
        """The tensors that the modules hold without having registered them."""
        return {
            f"{path}.{name}": value
            for module, path in zip(self.modules, self._paths, strict=True)
            for name, value in vars(module).items()
            if isinstance(value, Tensor)
        }
