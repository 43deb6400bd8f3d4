"""What a `build` has assigned to its modules: written back, left, undone or refused."""

from __future__ import annotations

from typing import Any

import numpy as np

from plait import _C
from plait._tensor import Tensor
from plait.nn.graph._runtime import arguments
from plait.nn.graph._runtime.guards import MISSING, TABLES, has_contents, is_same
from plait.nn.graph._runtime.symbolic import SymbolicScalar
from plait.nn.graph._trace.reads import Container, Reads, Seen

Replaced = list[tuple[str, Tensor, Tensor]]
"""State tensors, each between its name and its successor."""


def _changed_keys(before: dict[Any, Any], now: dict[Any, Any]) -> list[Any]:
    return [k for k in before | now if not is_same(before.get(k, MISSING), now.get(k, MISSING))]


def _put(holder: dict[Any, Any], key: Any, value: Any) -> None:
    if value is MISSING:
        holder.pop(key, None)
    else:
        holder[key] = value


def _as_dict(container: Container) -> dict[Any, Any]:
    contents = container.contents
    if isinstance(container.target, dict):
        return dict(zip(contents[::2], contents[1::2], strict=True))
    return dict(enumerate(contents))


def _restore(container: Container) -> None:
    target = container.target
    if isinstance(target, np.ndarray):
        target[...] = np.frombuffer(container.contents[1], target.dtype).reshape(target.shape)
        return
    target.clear()
    if isinstance(target, dict):
        target.update(_as_dict(container))
    else:
        (target.update if isinstance(target, set) else target.extend)(container.contents)


class Effects:
    """Sorts the changes that a run of `build` has made so far."""

    def __init__(self, reads: Reads, capture: _C.Capture) -> None:
        self._reads, self._capture = reads, capture
        self._replaced: Replaced = []
        self._refused: list[str] = []

    def take_back(self) -> Replaced:
        """Undoes the changes that a later call would read, and returns the tensors among them."""
        for seen in list(self._reads.seen.values()):
            if seen.is_state:
                self._take_back_attributes(seen)
        for container in self._reads.containers.values():
            if container.is_state and container.is_read:
                self._take_back_items(container)
        replaced, self._replaced = self._replaced, []
        return replaced

    def check(self) -> None:
        if self._refused:
            raise RuntimeError(
                f"the build of the graph called at {_C.user_line()} changes {self._refused[0]}, "
                "which a later call would read, but build runs only when the graph is compiled. "
                "Change it between the calls, or keep it in a buffer that exists before the first"
            )

    def _take_back_attributes(self, seen: Seen) -> None:
        is_module = seen.now is not seen.real
        for table in TABLES if is_module else ():
            before, now = seen.before[table], seen.now[table]
            for key in _changed_keys(before, now):
                self._sort(f"{seen.path}.{key}", before.get(key, MISSING), now.get(key), table)
                _put(now, key, before.get(key, MISSING))
        for key in seen.read & seen.written:
            old, new = seen.before.get(key, MISSING), seen.now.get(key, MISSING)
            if not is_same(old, new):
                self._sort(f"{seen.path}.{key}", old, new)
                _put(seen.now, key, old)

    def _take_back_items(self, container: Container) -> None:
        target = container.target
        if has_contents(target, container.contents):
            return
        if isinstance(target, dict | list):
            before = _as_dict(container)
            now = target if isinstance(target, dict) else dict(enumerate(target))
            for key in _changed_keys(before, now):
                name = f"{container.name}[{key!r}]"
                self._sort(name, before.get(key, MISSING), now.get(key, MISSING))
        else:
            self._refused.append(container.name)
        _restore(container)

    def _sort(self, name: str, old: Any, new: Any, table: str | None = None) -> None:
        capture = self._capture
        olds, news = arguments.tensors_in(old), arguments.tensors_in(new)
        is_state = table in ("_parameters", "_buffers") or any(map(capture.has_met, olds))
        if is_state and olds and len(olds) == len(news):
            self._replaced += [(name, a, b) for a, b in zip(olds, news, strict=True) if a is not b]
        # What is the same in every call is a cache, which the plan fills again each time.
        elif table == "_parameters" or not news or any(map(capture.depends_on_call, news)):
            self._refused.append(name)

    def undo(self) -> None:
        """After a run of `build` that was not the last, or that failed."""
        for seen in self._reads.seen.values():
            if seen.now is seen.real and (seen.is_state or seen.path == "self"):
                for key in seen.written:
                    _put(seen.real, key, seen.before.get(key, MISSING))
        for container in self._reads.containers.values():
            is_own = container.is_state or container.name.startswith(("self.", "the hooks of"))
            if is_own and not has_contents(container.target, container.contents):
                _restore(container)

    def keep(self) -> None:
        """Gives the modules what `build` only assigned. A tensor among that raises when used."""
        for seen in self._reads.seen.values():
            for key in seen.written if seen.now is not seen.real else ():
                value = seen.now.get(key, MISSING)
                if value is not MISSING and value is not seen.before.get(key, MISSING):
                    seen.real[key] = value._value() if type(value) is SymbolicScalar else value


def write_back(replaced: Replaced) -> None:
    """Makes each assignment a write to the old memory, which is where the next call reads."""
    for name, old, new in replaced:
        if new.shape != old.shape:
            raise RuntimeError(
                f"the build of the graph called at {_C.user_line()} gives {name.split('.')[-1]} "
                f"the shape {tuple(new.shape)} in place of {tuple(old.shape)}, but {name} is state "
                "and keeps its shape; return the new tensor, and pass it to the next call"
            )
    # One may have been assigned another's old value.
    values = [new.clone() for _, _, new in replaced]
    for (_, old, _), value in zip(replaced, values, strict=True):
        old.detach().copy_(value)
