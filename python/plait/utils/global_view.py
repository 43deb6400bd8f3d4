"""Converts whole trees of tensors, such as state dicts, between local and global."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from plait import _C
from plait._core.global_mode import current_global_mode, global_mode
from plait._core.placement import Sbps
from plait._core.pytree import tree_leaves, tree_map
from plait._ops import redistribute
from plait._tensor import Tensor

__all__ = ["current_global_mode", "global_mode", "to_global", "to_local"]

_SbpChoice = Sbps | Callable[[Any, Tensor], Sbps] | None


@dataclass
class _Absent:
    """Stands for a tensor on a rank that was only told the structure."""

    sbp: Sbps | None


def _passed_through(op: str, leaf: Any, warn: bool) -> Any:
    if warn and leaf is not None:
        warnings.warn(
            f"{op}: a {type(leaf).__name__} is no tensor, and stays as it is", stacklevel=2
        )
    return leaf


def _send(value: object, peer: int) -> None:
    _C.send(_C.from_array(np.frombuffer(pickle.dumps(value), np.uint8)), peer, True, "to_global")


def _receive(peer: int) -> Any:
    return pickle.loads(_C.to_array(_C.receive(peer, None, True, "to_global")).tobytes())


def _shared_structure(
    input: Any, placement: _C.placement, sbp_of: Callable[[Tensor], Sbps | None]
) -> Any:
    """Gives the first rank's structure to the ranks outside the placement that passed None."""
    if _C.is_dry_run() and input is not None:
        return input
    ranks = placement.ranks.reshape(-1).tolist()
    if _C.rank() not in ranks:
        _send(input is None, ranks[0])
        return _receive(ranks[0]) if input is None else input
    if _C.rank() == ranks[0]:
        for peer in sorted(set(range(_C.world_size())) - set(ranks)):
            if _receive(peer):
                outline = tree_map(
                    lambda leaf: _Absent(sbp_of(leaf)) if isinstance(leaf, Tensor) else leaf, input
                )
                _send(outline, peer)
    return input


def to_global(
    input: Any,
    placement: _C.placement | None = None,
    sbp: _SbpChoice = None,
    warn_on_non_tensor_leaf: bool = True,
    **kwargs: Any,
) -> Any:
    """Converts every tensor in nested dicts, lists and tuples as `plait.to_global` does.

    `sbp` may be a function of `(input, tensor)`. Ranks outside the placement may pass None, and
    get the structure from its first rank.
    """

    def sbp_of(tensor: Tensor) -> Sbps | None:
        return sbp(input, tensor) if callable(sbp) and not isinstance(sbp, _C.sbp) else sbp

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return redistribute.to_global(leaf, placement, sbp_of(leaf), **kwargs)
        if isinstance(leaf, _Absent):
            options = {key: value for key, value in kwargs.items() if key != "grad_sbp"}
            return redistribute.local_to_global(None, placement, leaf.sbp, **options)
        return _passed_through("to_global", leaf, warn_on_non_tensor_leaf)

    can_be_shared = isinstance(placement, _C.placement) and placement.ranks.max() < _C.world_size()
    # Every rank has a global tensor, so then none needs to be told anything.
    can_be_shared &= not any(isinstance(x, Tensor) and x.is_global for x in tree_leaves(input))
    tree = _shared_structure(input, placement, sbp_of) if placement and can_be_shared else input
    return tree_map(convert, tree)


def to_local(input: Any, *, copy: bool = False) -> Any:
    """Replaces every global tensor in nested dicts, lists and tuples by this rank's piece."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return redistribute.to_local(leaf, copy=copy)
        return _passed_through("to_local", leaf, True)

    return tree_map(convert, input)
