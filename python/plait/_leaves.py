"""Replacing the values inside nested dicts, lists and tuples."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any


def dict_like(like: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    with contextlib.suppress(TypeError):
        if len(made := type(like)(items)) == len(items):
            return made
    # Its constructor takes something else, as a defaultdict's does.
    made = copy.copy(like)
    for key, value in items.items():
        made[key] = value
    return made


def map_leaves(nest: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy of `nest`, in containers of the same classes, with each other value converted."""
    if isinstance(nest, dict):
        return dict_like(nest, {key: map_leaves(value, convert) for key, value in nest.items()})
    if isinstance(nest, list | tuple):
        items = [map_leaves(item, convert) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    return convert(nest)
