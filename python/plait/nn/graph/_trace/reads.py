"""Notes the Python values that a `build` reads, from which its plan's guards are made."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Collection, Mapping
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from plait._tensor import Tensor
from plait.amp import _Scaler
from plait.nn.graph._runtime.guards import (
    MISSING,
    TABLES,
    Guards,
    contents_of,
    has_contents,
    is_constant,
    is_same,
)
from plait.nn.graph._runtime.scalars import Scalars
from plait.nn.graph._runtime.symbolic import SymbolicScalar
from plait.nn.graph._trace import bytecode, interception
from plait.nn.modules.module import Module
from plait.nn.parameter import Parameter
from plait.optim.lr_scheduler import LRScheduler
from plait.optim.optimizer import Optimizer

_IMMUTABLE_TYPE = 1 << 8
_UNGUARDED = (Tensor, SymbolicScalar, Optimizer, _Scaler)
_MODULE_INTERNALS = frozenset({*TABLES, "_hooks", "_non_persistent_buffers_set"})


def _is_library(module_name: Any) -> bool:
    """Whether code from there reads no setting that a user would change between two calls."""
    package = str(module_name).partition(".")[0]
    return package in ("plait", "numpy") or package in sys.stdlib_module_names


def _is_data_descriptor(kind: type, name: str) -> bool:
    return hasattr(type(getattr(kind, name, None)), "__set__")


@dataclasses.dataclass(eq=False)
class Seen:
    """An object whose attributes the trace follows."""

    target: Any
    path: str
    is_state: bool
    """It is a module, or a module holds it."""
    real: dict[str, Any]
    before: dict[str, Any]
    """Its attributes when the trace first met it."""
    now: dict[str, Any]
    """For a module a copy of `real`, so that no other thread sees what `build` assigns."""
    read: set[str] = dataclasses.field(default_factory=set)
    """The attributes that were read before they were written."""
    written: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(eq=False)
class Container:
    """A list, a set, a dict or an array that the trace has met."""

    target: Any
    name: str
    is_state: bool
    contents: Any
    is_read: bool = False


class Reads:
    """Follows one run of `build`, between `start` and `stop`."""

    def __init__(
        self,
        scalars: Scalars,
        paths: Mapping[int, str],
        others: Mapping[int, Tensor],
        varying: Collection[tuple[int, str]],
        stand_in: Callable[[Any, str], Any],
    ) -> None:
        """`others` take the place of the modules' tensors with those ids. The float attributes in
        `varying` become run-time numbers. `stand_in` answers for optimizers and schedulers."""
        self._scalars, self._paths, self._others = scalars, paths, others
        self._varying, self._stand_in = varying, stand_in
        self.is_recording = False
        self.seen: dict[int, Seen] = {}
        self.containers: dict[int, Container] = {}
        self.guards = Guards()
        self._graph: Any = None
        self._ignored: dict[int, Any] = {}
        self._lookups: dict[tuple[int, str], tuple[str, Any, Any]] = {}
        self._kinds: list[type] = []

    def start(self, graph: Any, modules: list[Module], roots: Mapping[str, Any]) -> None:
        for kind in (Module, Optimizer, LRScheduler):
            self._intercept(kind)
        self._graph = graph
        self._see(graph, "self", is_state=False)
        for module in modules:
            self._see(module, "", is_state=True)
        for name, value in roots.items():
            self._note(value, name, is_state=False)
        self.is_recording = True

    def stop(self) -> None:
        self.is_recording = False
        while self._kinds:
            interception.stop(self._kinds.pop())

    def _intercept(self, kind: type) -> None:
        if not issubclass(kind, tuple(self._kinds)):
            interception.start(kind)
            self._kinds.append(kind)

    def get(self, target: Any, name: str, get_plainly: Callable[[Any, str], Any]) -> Any:
        self.is_recording = False
        try:
            value = self._read(target, name)
        finally:
            self.is_recording = True
        return get_plainly(target, name) if value is MISSING else value

    def set(self, target: Any, name: str, value: Any, set_plainly: Callable[..., None]) -> None:
        seen = self._seen_as(target)
        if seen is not None:
            seen.written.add(name)
        if seen is None or seen.now is seen.real or _is_data_descriptor(type(target), name):
            set_plainly(target, name, value)
        elif isinstance(value, Parameter | Module) or any(name in seen.now[t] for t in TABLES):
            seen.now.pop(name, None)
            set_plainly(target, name, value)  # It goes to a table, through the module's dict.
        else:
            seen.now[name] = value

    def _seen_as(self, target: Any) -> Seen | None:
        if id(target) not in self.seen and issubclass(type(target), Module):
            was_recording, self.is_recording = self.is_recording, False
            self._see(target, type(target).__name__, is_state=True)
            self.is_recording = was_recording
        return self.seen.get(id(target))

    def _read(self, target: Any, name: str) -> Any:
        """MISSING leaves the answer to the object."""
        if issubclass(type(target), Optimizer | LRScheduler):
            if (value := self._stand_in(target, name)) is not MISSING:
                return value
            if name == "param_groups":
                self._note(vars(target).get(name), name, is_state=True)
        if (seen := self._seen_as(target)) is None:
            return MISSING
        is_module = seen.now is not seen.real
        if name == "__dict__" and not is_module and target is not self._graph:
            self._note(seen.real, seen.path, seen.is_state)
        if name.startswith("__"):
            return seen.now if name == "__dict__" and is_module else MISSING
        value = seen.now.get(name, MISSING)
        if name not in seen.written and not (is_module and name in _MODULE_INTERNALS):
            value = self._note_attribute(seen, name, value)
        return (
            MISSING if value is not MISSING and _is_data_descriptor(type(target), name) else value
        )

    def _note_attribute(self, seen: Seen, name: str, value: Any) -> Any:
        path = f"{seen.path}.{name}"
        if isinstance(value, float) and (id(seen.real), name) in self._varying:
            source = self._scalars.add_attribute(path, self._reader(seen, name))
            return SymbolicScalar.of(self._scalars, source)
        if isinstance(value, list | collections.deque) and bytecode.only_appends(sys._getframe(4)):
            self._container(value, path, seen.is_state)
        elif name not in seen.read:
            seen.read.add(name)
            self._note(value, path, seen.is_state)
            kind = type(seen.target)
            if value is MISSING:
                self._look_up(kind, name, f"{kind.__name__}.{name}")
            if name in getattr(kind, "__slots__", ()):
                self._look_up(seen.target, name, path)
        return value

    def _reader(self, seen: Seen, name: str) -> Callable[[], Any]:
        if seen.target is not self._graph:
            return functools.partial(seen.real.get, name)
        graph: Any = weakref.ref(self._graph)
        return lambda: vars(graph()).get(name)

    def _look_up(self, holder: Any, key: str, name: str) -> Any:
        """Guards an entry of a dict, or an attribute that is not in the dict of its object."""
        find = dict.get if type(holder) is dict else getattr
        if (id(holder), key) in self._lookups:
            return self._lookups[id(holder), key][2]
        value = find(holder, key, MISSING)
        # A class method is bound anew each time.
        if find(holder, key, MISSING) is value:
            self._lookups[id(holder), key] = name, holder, value
        self._note(value.fget if isinstance(value, property) else value, name, is_state=False)
        return value

    def _note(self, value: Any, name: str, is_state: bool) -> None:
        """Follows what can change inside a value that was read."""
        pending = [(value, name)]
        while pending:
            value, name = pending.pop()
            if value is MISSING or is_constant(value) or issubclass(type(value), _UNGUARDED):
                continue
            if isinstance(value, SimpleNamespace):
                value = vars(value)
            if isinstance(value, list | set | dict | collections.deque | np.ndarray):
                container = self._container(value, name, is_state)
                was_read, container.is_read = container.is_read, True
                if was_read or isinstance(value, np.ndarray):
                    continue
            if isinstance(value, dict):
                pending += [(item, f"{name}[{key!r}]") for key, item in value.items()]
            elif isinstance(value, list | set | tuple | frozenset | collections.deque):
                items = enumerate(value)
                pending += [(x, f"{name}[{i}]") for i, x in items if not is_constant(x)]
            elif callable(value) and not isinstance(value, Module):
                self._note_callable(value, name)
            else:
                self._see(value, name, is_state)

    def _note_callable(self, value: Any, name: str) -> None:
        if id(value) in self._ignored or isinstance(value, type):
            return
        parts: tuple[Any, ...] = ()
        if isinstance(value, MethodType):
            parts = value.__func__, value.__self__
        elif isinstance(value, functools.partial):
            parts = value.func, value.args, value.keywords
        elif not isinstance(value, FunctionType):
            self._see(value, name, is_state=False)
            parts = (type(value).__call__,) if id(value) in self.seen else ()
        self._ignored[id(value)] = value
        self._note(parts, name, is_state=False)
        if isinstance(value, FunctionType):
            self._note(getattr(value, "__wrapped__", None), name, is_state=False)
            if not _is_library(value.__globals__.get("__name__")):
                self._note_outer_variables(value)

    def _note_outer_variables(self, function: FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name, *attributes in sorted(bytecode.outer_names(function.__code__)):
            try:
                if name in cells:
                    value = self._look_up(cells[name], "cell_contents", name)
                else:
                    value = self._look_up(function.__globals__, name, name)
            except ValueError:  # The cell is still empty.
                continue
            # Settings are also kept in Python modules and in classes.
            for attribute in attributes:
                if not isinstance(value, ModuleType | type) or _is_library(
                    value.__name__ if isinstance(value, ModuleType) else value.__module__
                ):
                    break
                name = f"{name}.{attribute}"
                value = self._look_up(value, attribute, name)

    def _container(self, value: Any, name: str, is_state: bool) -> Container:
        if id(value) not in self.containers:
            self.containers[id(value)] = Container(value, name, is_state, contents_of(value))
        return self.containers[id(value)]

    def _see(self, target: Any, path: str, is_state: bool) -> None:
        kind = type(target)
        if id(target) in self.seen or id(target) in self._ignored:
            return
        real = getattr(target, "__dict__", {})
        if isinstance(target, Module):
            return self._see_module(target, self._paths.get(id(target), path), real)
        is_followed = isinstance(target, LRScheduler | argparse.Namespace) or target is self._graph
        if is_followed or not (kind.__flags__ & _IMMUTABLE_TYPE or _is_library(kind.__module__)):
            self._intercept(kind)
            self.seen[id(target)] = Seen(target, path, is_state, real, dict(real), real)

    def _see_module(self, module: Module, path: str, real: dict[str, Any]) -> None:
        if "_hooks" not in real:  # It is being made, in `build`.
            self._ignored[id(module)] = module
            return
        self.guards.add_module(path, module)
        before, now = dict(real), dict(real)
        for table in TABLES:
            before[table] = {key: self._others.get(id(x), x) for key, x in real[table].items()}
            now[table] = dict(before[table])
        self.seen[id(module)] = Seen(module, path, True, real, before, now)
        for hooks in real["_hooks"].by_kind.values() if real["_hooks"] is not None else []:
            self._container(hooks, f"the hooks of {path}", is_state=False)
            self._note(tuple(hook.function for hook in hooks), f"a hook of {path}", is_state=False)

    def finished_guards(self, has_met: Callable[[Tensor], bool]) -> Guards:
        """Leaves out what `build` itself has changed outside its modules, such as a counter.

        A tensor that it has used and replaced stays, so that the next call does not go on with it.
        """

        def is_guarded(old: Any, new: Any) -> bool:
            return is_same(old, new) or (isinstance(old, Tensor) and has_met(old))

        guards = self.guards
        for seen in self.seen.values():
            for key in seen.read:
                old = seen.before.get(key, MISSING)
                if not is_guarded(old, seen.now.get(key, MISSING)):
                    continue
                if seen.target is self._graph:
                    guards.of_graph[key] = old
                else:
                    guards.entries.add(f"{seen.path}.{key}", seen.real, key, old)
        for (_, key), (name, holder, old) in self._lookups.items():
            is_dict = type(holder) is dict
            if is_guarded(old, (dict.get if is_dict else getattr)(holder, key, MISSING)):
                (guards.entries if is_dict else guards.attributes).add(name, holder, key, old)
        for each in self.containers.values():
            if each.is_read and has_contents(each.target, each.contents):
                guards.containers.append((each.name, each.target, each.contents))
        return guards

    def settings(self) -> dict[str, dict[str, Any]]:
        """The flags, numbers and strings that it read of the graph's modules, by their paths."""
        return {
            seen.path: {
                key: value
                for key in sorted(seen.read)
                if type(value := seen.before.get(key, MISSING)) in (bool, int, float, str)
            }
            for seen in self.seen.values()
            if id(seen.target) in self._paths
        }
