"""Matching a checkpoint against the objects that it is to fill. Nothing is changed here."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeAlias

from plait import _C, _nests
from plait._nests import Node, Path, dotted, kind_of
from plait._tensor import Tensor
from plait._together import CheckpointError
from plait.checkpoint._contents import is_held_here, is_plain, is_stateful
from plait.checkpoint._graphs import TRAINING, parts_of
from plait.checkpoint._reader import Block, Reader
from plait.nn import Graph, Module
from plait.optim import Optimizer
from plait.optim.lr_scheduler import LRScheduler
from plait.optim.optimizer import _form

# Making a global tensor is a step of all ranks, so it is put off until all have passed the checks.
Later: TypeAlias = Callable[[], Any]

_NOT_PLAIN = ("tensor", "object", "generator")


class SavedOptimizer(NamedTuple):
    """The settings, as a state dict with no state; and the state, by parameter."""

    settings: dict[str, Any]
    state: dict[Tensor, Later]


@dataclasses.dataclass
class Changes:
    """All that a load will do, every byte of which has been checked."""

    objects: list[tuple[Any, Later]] = dataclasses.field(default_factory=list)
    optimizers: list[tuple[Optimizer, SavedOptimizer]] = dataclasses.field(default_factory=list)
    tensors: list[tuple[Tensor, str]] = dataclasses.field(default_factory=list)
    generators: list[tuple[_C.Generator, list[int]]] = dataclasses.field(default_factory=list)
    graphs: list[tuple[Graph, int]] = dataclasses.field(default_factory=list)
    """Each with its count of calls."""


def members_of_value(value: Any) -> dict[Any, Any]:
    """What a dict, a list or a tuple holds, by key or by position; nothing for another value."""
    if isinstance(value, Mapping):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, list | tuple) else {}


def _is_filled_in_place(value: Any) -> bool:
    if isinstance(value, Tensor | _C.Generator) or is_stateful(value):
        return True
    return any(map(_is_filled_in_place, members_of_value(value).values()))


def _is_usable(node: Node) -> bool:
    return kind_of(node) != "by_rank" or len(node["items"]) == _C.world_size()


def fill(reader: Reader, target: Tensor, name: str) -> Tensor:
    """Reads this rank's region of a saved tensor into `target`. Nothing is sent."""
    if _C.is_blank(target):
        return target
    if is_held_here(target):
        block = reader.read(name, Block(*_C.region_of(target)))
    else:
        block = _C.empty((0,), target.dtype)
    _C.load_region_(target.detach(), block)
    return target


class Matcher:
    """Walks the saved structure beside the live one, and collects the `changes`."""

    def __init__(self, reader: Reader) -> None:
        self.changes = Changes()
        self._reader = reader
        self._filled: set[tuple[int, str]] = set()
        # The optimizers' tensors that graphs use, by id. To replace one would cost a compile.
        self._planned: set[int] = set()

    def match_state(self, state: Mapping[str, Any]) -> dict[Any, Later]:
        """The new entries of `state`. It may leave out what is saved, but not the reverse."""
        saved = self._members(self._reader.index.state, ())
        if missing := [key for key in state if key not in saved]:
            self._refuse((), f"has no {missing[0]!r}; it holds {list(saved)}")
        entries = {key: self._match(state[key], saved[key], (key,)) for key in state}
        for key, node in saved.items():
            parts = _nests.walk(node)
            if key not in state and all(
                kind_of(x) not in _NOT_PLAIN and _is_usable(x) for x in parts
            ):
                entries[key] = self._value(node, None, (key,))
        self._match_generator(_C.default_generator(), self._reader.index.random, ("random",))
        return entries

    def _refuse(self, path: Path, problem: str) -> NoReturn:
        subject = repr(dotted(path)) if path else "the checkpoint"
        raise CheckpointError(f"{self._reader.folder}: {subject} {problem}")

    def _own(self, node: Node, path: Path) -> Node:
        """This rank's version of a node."""
        if not _is_usable(node):
            self._refuse(
                path,
                f"differed between the {len(node['items'])} ranks that saved it, so it cannot be "
                f"loaded on {_C.world_size()}; make it global or equal on all, or leave it out",
            )
        return node["items"][_C.rank()] if kind_of(node) == "by_rank" else node

    def _members(self, node: Node, path: Path) -> dict[Any, Node]:
        node = self._own(node, path)
        if kind_of(node) == "object":
            return self._members(node["items"][0], path)
        if not _nests.is_container(node):
            self._refuse(path, f"was saved as {_describe(node)}, which cannot fill what it is now")
        return _nests.members_of(node)

    def _match(self, target: Any, node: Node, path: Path) -> Later:
        if isinstance(target, Tensor):
            self._match_tensor(target, node, path)
        elif isinstance(target, _C.Generator):
            self._match_generator(target, node, path)
        elif is_plain(target, Module):
            self._match_members(target.state_dict(keep_vars=True), self._members(node, path), path)
        elif is_plain(target, Graph):
            self._match_graph(target, node, path)
        elif is_plain(target, Optimizer):
            self._match_optimizer(target, node, path)
        elif is_stateful(target):
            present = target.state_dict()
            if isinstance(target, LRScheduler):
                self._check_kind(target, present, self._members(node, path), path)
            self.changes.objects.append((target, self._value(node, present, path)))
        elif _is_filled_in_place(target):
            members = self._match_members(members_of_value(target), self._members(node, path), path)
            return lambda: with_members(target, {key: later() for key, later in members.items()})
        else:
            return self._value(node, None, path)
        return lambda: target

    def _match_members(
        self, targets: dict[Any, Any], saved: dict[Any, Node], path: Path
    ) -> dict[Any, Later]:
        if missing := [key for key in targets if key not in saved]:
            self._refuse(path, f"was saved without {missing!r:.500}")
        if extra := [key for key in saved if key not in targets]:
            self._refuse(path, f"has no place for the saved {extra!r:.500}")
        return {key: self._match(targets[key], saved[key], (*path, key)) for key in targets}

    def _match_graph(self, graph: Graph, node: Node, path: Path) -> None:
        """Only the weights pass between a graph that trains and one that does not."""
        parts, saved = parts_of(graph), self._members(node, path)
        training, saved_training = parts.pop(TRAINING, None), saved.pop(TRAINING, None)
        self._match_members(parts, saved, path)
        if training is None or saved_training is None:
            return
        path = (*path, TRAINING)
        saved = self._members(saved_training, path)
        # Mixed precision may be switched on or off between two runs.
        if "scaler" not in training or "scaler" not in saved:
            training.pop("scaler", None)
            saved.pop("scaler", None)
        self._planned |= {
            id(value)
            for optimizer in graph._parts.optimizers
            for state in optimizer.state.values()
            for value in state.values()
            if isinstance(value, Tensor)
        }
        self.changes.graphs.append((graph, self._match_members(training, saved, path)["calls"]()))

    def _verified(self, node: Node, like: Tensor, path: Path) -> str:
        """The name of the saved tensor, once the region that `like` holds is known to be sound."""
        if like.is_global and kind_of(node) == "by_rank":
            self._refuse(path, "differed between the ranks that saved it, and cannot become global")
        node = self._own(node, path)
        if kind_of(node) != "tensor":
            self._refuse(path, f"was saved as {_describe(node)}, not as a tensor")
        name: str = node["name"]
        shape = self._reader.index.tensors[name].shape
        if shape != tuple(like.shape):
            self._refuse(path, f"was saved with shape {shape}, but has {tuple(like.shape)}")
        if is_held_here(like):
            self._reader.verify(name, Block(*_C.region_of(like)))
        return name

    def _match_tensor(self, target: Tensor, node: Node, path: Path) -> None:
        tie = id(target), _nests.to_text(node)
        if tie not in self._filled:
            self._filled.add(tie)
            self.changes.tensors.append((target, self._verified(node, target, path)))

    def _match_generator(self, target: _C.Generator, node: Node, path: Path) -> None:
        versions = node["items"] if kind_of(node) == "by_rank" else [node] * _C.world_size()
        if any(kind_of(each) != "generator" for each in versions):
            self._refuse(path, f"was saved as {_describe(versions[0])}, not as a generator")
        if _C.rank() < len(versions):
            words = versions[_C.rank()]["state"]
        else:
            # A new rank keeps its local stream: another rank's would repeat that rank's numbers.
            words = [*target._state()[:2], *versions[0]["state"][2:]]
        self.changes.generators.append((target, words))

    def _check_kind(
        self, target: object, settings: Mapping[str, Any], saved: Mapping[str, Any], path: Path
    ) -> None:
        if missing := [name for name in settings if name not in saved]:
            kind = type(target).__name__
            self._refuse(path, f"was not saved from a {kind}: it has no {missing[0]!r}")

    def _match_optimizer(self, optimizer: Optimizer, node: Node, path: Path) -> None:
        """The state is made beside the parameters, so the optimizer need not have any yet."""
        saved = self._members(node, path)
        self._check_kind(optimizer, dict.fromkeys(["param_groups", "state"]), saved, path)
        groups = self._value(saved["param_groups"], None, (*path, "param_groups"))()
        was, now = ([len(g["params"]) for g in each] for each in (groups, optimizer.param_groups))
        if was != now:
            self._refuse(path, f"was saved with groups of {was} parameters, but has {now}")
        for group in groups:
            self._check_kind(optimizer, optimizer.defaults, group, path)
        numbers = (number for group in groups for number in group["params"])
        parameters = dict(zip(numbers, optimizer._parameters(), strict=True))
        state = {
            parameters[number]: self._parameter_state(
                optimizer, parameters[number], each, (*path, "state", number)
            )
            for number, each in self._members(saved["state"], path).items()
        }
        settings = {"state": {}, "param_groups": groups}
        self.changes.optimizers.append((optimizer, SavedOptimizer(settings, state)))

    def _parameter_state(
        self, optimizer: Optimizer, parameter: Tensor, node: Node, path: Path
    ) -> Later:
        def entry(key: str, node: Node) -> Later:
            if kind_of(own := self._own(node, (*path, key))) != "tensor":
                return self._value(node, None, (*path, key))
            present = optimizer.state.get(parameter, {}).get(key, parameter)
            if id(present) in self._planned and _form(present) == _form(parameter):
                return self._match(present, node, (*path, key))
            name = own["name"]
            shape = self._reader.index.tensors[name].shape
            if shape != parameter.shape and not optimizer._is_built_in:
                whole = self._new_tensor(node, None, (*path, key))
                return lambda: optimizer._restored(key, whole(), parameter)
            self._verified(node, parameter, (*path, key))
            return lambda: fill(self._reader, _empty_like(parameter, parameter.dtype), name)

        entries = {key: entry(key, each) for key, each in self._members(node, path).items()}
        return lambda: {key: later() for key, later in entries.items()}

    def _value(self, node: Node, like: Any, path: Path) -> Later:
        """A new value. Its tensors lie as those in `like` do, and are local where it has none."""
        own = self._own(node, path)
        if kind_of(own) == "object":
            return self._value(own["items"][0], like, path)
        if kind_of(own) == "tensor":
            return self._new_tensor(node, like, path)
        if kind_of(own) == "generator":
            generator = _C.Generator()
            generator._set_state(own["state"])
            return lambda: generator
        if not _nests.is_container(own):
            return lambda: _nests.decode(own)
        likes = members_of_value(like)
        members = {
            key: self._value(each, likes.get(key), (*path, key))
            for key, each in _nests.members_of(own).items()
        }
        return lambda: _nests.rebuilt(own, {key: later() for key, later in members.items()})

    def _new_tensor(self, node: Node, like: Any, path: Path) -> Later:
        name = self._own(node, path)["name"]
        if isinstance(like, Tensor) and like.is_global:
            self._verified(node, like, path)
            dtype = self._reader.dtype_of(name)
            return lambda: fill(self._reader, _empty_like(like, dtype), name)
        whole = Block.whole(self._reader.index.tensors[name].shape)
        self._reader.verify(name, whole)
        return lambda: self._reader.read(name, whole)


def _describe(node: Node) -> str:
    return f"a value of the kind {kind_of(node) or type(node).__name__!r}"


def _empty_like(like: Tensor, dtype: _C.dtype) -> Tensor:
    if like.is_local:
        return _C.empty(like.shape, dtype, None, None, like.is_cuda)
    return _C.empty(like.shape, dtype, like.placement, like.sbp)


def with_members(target: Any, members: dict[Any, Any]) -> Any:
    """A container of the kind of `target`."""
    if isinstance(target, Mapping):
        return members
    return list(members.values()) if isinstance(target, list) else tuple(members.values())
