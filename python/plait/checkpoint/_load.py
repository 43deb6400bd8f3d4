"""Loading: check everything, then do what may be refused and can be undone, then write tensors."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from plait import _together
from plait._tensor import Tensor
from plait._together import CheckpointError
from plait.checkpoint._contents import check_state
from plait.checkpoint._graphs import go_on_from
from plait.checkpoint._match import Changes, Matcher, fill, members_of_value, with_members
from plait.checkpoint._reader import Reader
from plait.checkpoint._save import wait_for_earlier_save
from plait.optim import Optimizer


def _snapshot(value: Any) -> Any:
    """A copy of a state dict, which may share memory and containers with its object."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if not isinstance(value, dict | list | tuple):
        return value
    return with_members(value, {k: _snapshot(v) for k, v in members_of_value(value).items()})


def _undo_of(optimizer: Optimizer) -> Callable[[], None]:
    state, groups = optimizer.state, [dict(group) for group in optimizer.param_groups]

    def undo() -> None:
        optimizer.state = state
        for group, before in zip(optimizer.param_groups, groups, strict=True):
            group.clear()
            group.update(before)

    return undo


def _hand_over(changes: Changes, undos: list[Callable[[], object]]) -> None:
    """Gives objects their state. Optimizers come last, since a scheduler sets their rates too."""
    undos += [
        partial(each.load_state_dict, _snapshot(each.state_dict())) for each, _ in changes.objects
    ]
    undos += [_undo_of(optimizer) for optimizer, _ in changes.optimizers]
    for each, state in changes.objects:
        each.load_state_dict(state())
    for optimizer, saved in changes.optimizers:
        optimizer.load_state_dict(saved.settings)
        # Through the state dict, each tensor would be copied once more.
        optimizer.state.update({parameter: state() for parameter, state in saved.state.items()})


def _open(path: str | os.PathLike[str], state: object) -> Reader:
    check_state("checkpoint.load", state)
    return Reader(Path(path))


def _check_same_save(reader: Reader, first_file: list[str]) -> None:
    if reader.index.files[:1] != first_file:
        raise CheckpointError(
            f"{reader.folder}: the ranks see different checkpoints; they must all load one folder, "
            "while no other job saves to it"
        )


def load(path: str | os.PathLike[str], state: dict[str, Any]) -> dict[str, Any]:
    """Fills `state` from a checkpoint, and restores the random state. All ranks call it.

    Modules, optimizers, schedulers, graphs, generators and tensors are filled in place, in the
    layouts that they have now, each rank reading only its regions. `state` gets the saved plain
    values, and is returned. If the load fails, nothing has changed, and every rank raises the same
    error.
    """
    wait_for_earlier_save()
    reader = _together.on_all(lambda: _open(path, state))
    first_file = _together.share(reader.index.files[:1])
    _together.on_all(lambda: _check_same_save(reader, first_file))
    matcher = Matcher(reader)
    entries = _together.on_all(lambda: matcher.match_state(state))
    values = _together.on_all(lambda: {key: later() for key, later in entries.items()})

    undos: list[Callable[[], object]] = []
    try:
        _together.on_all(lambda: _hand_over(matcher.changes, undos))
    except Exception:
        for undo in undos:
            with contextlib.suppress(Exception):  # An object may refuse every state dict.
                undo()
        raise

    # No rank returns before all have read, or it could replace the checkpoint under them.
    _together.on_all(lambda: [fill(reader, *each) for each in matcher.changes.tensors])
    for generator, words in matcher.changes.generators:
        generator._set_state(words)
    for graph, calls in matcher.changes.graphs:
        go_on_from(graph, calls)
    state.update(values)
    return state
