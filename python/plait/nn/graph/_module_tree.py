"""The modules of a graph and their tensors, by name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from plait import _C
from plait._tensor import Tensor
from plait.nn.modules.module import TABLES, Module


class ModuleTree:
    """The parameters, buffers and children of some modules, as they are now."""

    def __init__(self, tops: Mapping[str, Module]) -> None:
        self._tops = dict(tops)
        self.modules: dict[str, Module] = {}
        """By path. A shared one comes once, under its first path."""
        self.tensors: dict[str, Tensor] = {}
        """By name. A tied one comes once, under its first name."""
        self.paths: dict[int, str] = {}
        """By the module's id."""
        named: set[int] = set()
        for prefix, top in tops.items():
            below = dict(self._visit(prefix, top))
            self.modules |= below
            for table in "_parameters", "_buffers":
                for path, module in below.items():
                    for name, tensor in getattr(module, table).items():
                        if tensor is not None and id(tensor) not in named:
                            named.add(id(tensor))
                            self.tensors[f"{path}.{name}"] = tensor
        self._tables = [getattr(x, table) for x in self.modules.values() for table in TABLES]
        self._held = _C.entries_of(self._tables)

    def _visit(self, path: str, module: Module | None) -> Iterator[tuple[str, Module]]:
        if module is not None and id(module) not in self.paths:
            self.paths[id(module)] = path
            yield path, module
            for name, child in module._modules.items():
                yield from self._visit(f"{path}.{name}", child)

    def are_all_of(self, tops: Mapping[str, Module]) -> bool:
        """Whether walking `tops` now would find the same."""
        are_same_tops = list(tops.items()) == list(self._tops.items())
        return are_same_tops and _C.have_entries(self._tables, self._held)

    def attributes(self) -> dict[str, Tensor]:
        """The tensors that the modules hold without having registered them."""
        return {
            f"{path}.{name}": value
            for path, module in self.modules.items()
            for name, value in vars(module).items()
            if isinstance(value, Tensor)
        }
