"""Takes the tensors out of nested tuples, lists and dicts, and puts others back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

from plait._tensor import Tensor


def tensors_in(nest: Any) -> list[Tensor]:
    if isinstance(nest, Tensor):
        return [nest]
    if isinstance(nest, dict):
        nest = list(nest.values())
    if isinstance(nest, tuple | list):
        return [tensor for item in nest for tensor in tensors_in(item)]
    return []


def with_leaves(nest: Any, leaves: Iterator[Any], kind: type = Tensor) -> Any:
    """A copy of `nest` in which each instance of `kind` is replaced by the next of `leaves`."""
    if isinstance(nest, kind):
        return next(leaves)
    if isinstance(nest, dict):
        items = {key: with_leaves(value, leaves, kind) for key, value in nest.items()}
        if isinstance(nest, defaultdict):
            return defaultdict(nest.default_factory, items)
        return type(nest)(items)
    if isinstance(nest, tuple | list):
        parts = [with_leaves(item, leaves, kind) for item in nest]
        return type(nest)(*parts) if hasattr(nest, "_fields") else type(nest)(parts)
    return nest


def signature_of(nest: Any) -> Hashable:
    """All that selects a plan: the structure, the constants, and each tensor's meta."""
    if isinstance(nest, Tensor):
        return nest.shape, nest.dtype, nest.is_global and (nest.placement, nest.sbp)
    if isinstance(nest, dict):
        return type(nest), tuple((key, signature_of(value)) for key, value in nest.items())
    if isinstance(nest, tuple | list):
        return type(nest), tuple(map(signature_of, nest))
    if not isinstance(nest, Hashable):
        raise TypeError(
            f"a graph takes tensors and constants, in tuples, lists and dicts, but got a "
            f"{type(nest).__name__}; convert it with plait.tensor()"
        )
    # NaN equals nothing, and would compile a plan on every call.
    return type(nest), nest.hex() if isinstance(nest, float) else nest
