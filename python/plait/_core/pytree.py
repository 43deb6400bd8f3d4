"""Pytrees: values in nested dicts, lists and tuples. Any other value is a leaf."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any


def is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def children(node: Any) -> dict[Any, Any]:
    """What a mapping, a list or a tuple holds, by key or by position; nothing for a leaf."""
    if isinstance(node, Mapping):
        return dict(node)
    return dict(enumerate(node)) if isinstance(node, list | tuple) else {}


def with_children(node: Any, items: dict[Any, Any]) -> Any:
    """A dict or a sequence of the class of `node` that holds `items` in the place of its own."""
    kind = type(node)
    if not isinstance(node, dict):
        return kind(*items.values()) if is_named_tuple(node) else kind(list(items.values()))
    with contextlib.suppress(TypeError):
        if len(made := kind(items)) == len(items):
            return made
    # Its constructor takes something else, as a defaultdict's does.
    made = copy.copy(node)
    for key, value in items.items():
        made[key] = value
    return made


def tree_map(convert: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of `tree`, in containers of the same classes, with each leaf converted."""
    if not isinstance(tree, dict | list | tuple):
        return convert(tree)
    return with_children(tree, {key: tree_map(convert, x) for key, x in children(tree).items()})


def tree_leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, dict | list | tuple):
        return [tree]
    return [leaf for child in children(tree).values() for leaf in tree_leaves(child)]
