"""What the modules held when a graph was traced, and what `build` assigned to them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from plait import _C
from plait._tensor import Tensor
from plait.nn.modules.module import Module


class Members:
    """The parameters, buffers and children of some modules, as they are now."""

    def __init__(self, tops: Iterable[Module]) -> None:
        modules = {id(module): module for top in tops for module in top.modules()}.values()
        self._attributes = [(vars(module), dict(vars(module))) for module in modules]
        self._held: list[tuple[dict[str, Any], str, Any]] = [
            (table, name, member)
            for module in modules
            for table in (module._parameters, module._buffers, module._modules)
            for name, member in table.items()
        ]

    def are_unchanged(self) -> bool:
        return all(table.get(name) is member for table, name, member in self._held)

    def put_back(self, capture: _C.Capture) -> list[tuple[str, Tensor, Tensor]]:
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
        for attributes, before in self._attributes:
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
        self._attributes = []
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
