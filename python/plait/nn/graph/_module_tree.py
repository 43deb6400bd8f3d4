"""The modules of a graph and their tensors, by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from plait import _C
from plait._tensor import Tensor
from plait.nn.modules.module import Module


class ModuleTree:
    """The parameters, buffers and children of some modules, as they are now."""

    def __init__(self, tops: Mapping[str, Module]) -> None:
        self._tops = dict(tops)
        self.modules: list[Module] = []
        self.paths: dict[int, str] = {}
        """By the module's id."""
        self.tensors: dict[str, Tensor] = {}
        """By name. A tied one comes once, under its first name."""
        self._tables: list[dict[str, Any]] = []
        named: set[int] = set()
        for path, top in tops.items():
            first = len(self.modules)
            self._visit(path, top)
            for table in "_parameters", "_buffers":
                for module in self.modules[first:]:
                    for name, tensor in getattr(module, table).items():
                        if tensor is not None and id(tensor) not in named:
                            named.add(id(tensor))
                            self.tensors[f"{self.paths[id(module)]}.{name}"] = tensor
        self._held = _C.entries_of(self._tables)

    def _visit(self, path: str, module: Module | None) -> None:
        if module is None or id(module) in self.paths:
            return
        self.modules.append(module)
        self.paths[id(module)] = path
        self._tables += module._parameters, module._buffers, module._modules
        for name, child in module._modules.items():
            self._visit(f"{path}.{name}", child)

    def are_all_of(self, tops: Mapping[str, Module]) -> bool:
        """Whether walking `tops` now would find the same."""
        are_same_tops = list(tops.items()) == list(self._tops.items())
        return are_same_tops and _C.have_entries(self._tables, self._held)

    def attributes(self) -> dict[str, Tensor]:
        """The tensors that the modules hold without having registered them."""
        return {
            f"{path}.{name}": value
            for module, path in zip(self.modules, self.paths.values(), strict=True)
            for name, value in vars(module).items()
            if isinstance(value, Tensor)
        }
