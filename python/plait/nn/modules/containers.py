"""Modules that hold other modules, or parameters, in order or by name."""

from __future__ import annotations

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, ClassVar, Self

from plait._tensor import Tensor
from plait.nn.modules.module import Module
from plait.nn.parameter import Parameter

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


class _Container(Module):
    _table: ClassVar[str] = "_modules"

    @property
    def _items(self) -> dict[str, Any]:
        items: dict[str, Any] = self.__dict__[self._table]
        return items

    def _put(self, name: str, item: Any) -> None:
        if self._table == "_parameters" and type(item) is Tensor:
            item = Parameter(item)
        self._register(self._table, name, item)

    def __len__(self) -> int:
        return len(self._items)

    def extra_repr(self) -> str:
        return "\n".join(
            f"({name}): Parameter of shape {tuple(parameter.shape)}"
            for name, parameter in self._parameters.items()
            if parameter is not None
        )


class _List(_Container):
    def _name_at(self, index: int) -> str:
        if not -len(self) <= index < len(self):
            raise IndexError(f"{type(self).__name__}: no index {index} among {len(self)} items")
        return list(self._items)[index]

    def _renumber(self, items: list[Any]) -> None:
        self._items.clear()
        self.extend(items)

    def _part(self, items: dict[str, Any]) -> _List:
        part = type(self)()
        return part.extend(items.values())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items.values())

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._part(dict(list(self._items.items())[index]))
        return self._items[self._name_at(index)]

    def __setitem__(self, index: int, item: Any) -> None:
        self._put(self._name_at(index), item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)

    def __iadd__(self, items: Iterable[Any]) -> Self:
        return self.extend(items)

    def __add__(self, items: Iterable[Any]) -> Self:
        return type(self)().extend([*self, *items])

    def append(self, item: Any, /) -> Self:
        """Adds an item at the end."""
        number = len(self)
        while str(number) in self._items:  # A slice of a Sequential keeps its old numbers.
            number += 1
        self._put(str(number), item)
        return self

    def extend(self, items: Iterable[Any], /) -> Self:
        """Adds items at the end."""
        for item in list(items):
            self.append(item)
        return self

    def insert(self, index: int, item: Any, /) -> Self:
        """Adds an item before `index`, and numbers all items afresh."""
        *items, added = self.append(item)
        items.insert(index, added)
        self._renumber(items)
        return self

    def pop(self, index: int | slice = -1, /) -> Any:
        """Removes an item and returns it."""
        item = self[index]
        del self[index]
        return item


class _Dict(_Container):
    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __contains__(self, key: str) -> bool:
        return key in self._items

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __setitem__(self, key: str, item: Any) -> None:
        self._put(key, item)

    def __delitem__(self, key: str) -> None:
        del self._items[key]

    def keys(self) -> KeysView[str]:
        """The names."""
        return self._items.keys()

    def values(self) -> ValuesView[Any]:
        """The items."""
        return self._items.values()

    def items(self) -> ItemsView[str, Any]:
        """The names with their items."""
        return self._items.items()

    def pop(self, key: str) -> Any:
        """Removes an item and returns it."""
        return self._items.pop(key)

    def clear(self) -> None:
        """Removes all items."""
        self._items.clear()

    def update(self, items: Mapping[str, Any] | Iterable[tuple[str, Any]], /) -> None:
        """Adds or replaces items, from a mapping or from pairs."""
        for key, item in dict(items).items():
            self._put(key, item)


class Sequential(_List):
    """Calls its modules one after another. They are numbered, or named by one dict."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        super().__init__()
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def _part(self, items: dict[str, Any]) -> Sequential:
        return Sequential(items)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleList(_List):
    """A list whose modules are registered."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)


class ModuleDict(_Dict):
    """A dict whose modules are registered."""

    def __init__(
        self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None
    ) -> None:
        super().__init__()
        self.update(() if modules is None else modules)


class ParameterList(_List):
    """A list whose tensors are registered as parameters."""

    _table = "_parameters"

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)


class ParameterDict(_Dict):
    """A dict whose tensors are registered as parameters."""

    _table = "_parameters"

    def __init__(
        self, parameters: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | None = None
    ) -> None:
        super().__init__()
        self.update(() if parameters is None else parameters)
