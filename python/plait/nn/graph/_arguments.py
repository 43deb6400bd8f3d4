"""Takes the tensors out of nested tuples, lists and dicts, and puts others back."""

from __future__ import annotations

from collections import OrderedDict, namedtuple
from collections.abc import Hashable, Iterator
from typing import Any

from plait import _nests
from plait._leaves import map_leaves
from plait._tensor import Tensor


class Result:
    """Marks the place of a tensor in what `build` returned."""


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
    return map_leaves(nest, lambda leaf: next(leaves) if isinstance(leaf, kind) else leaf)


def signature_of(nest: Any) -> Hashable:
    """All that selects a plan: the structure, the constants, and each tensor's meta."""
    if isinstance(nest, Tensor):
        return (
            nest.shape,
            nest.dtype,
            (nest.placement, nest.sbp) if nest.is_global else nest.is_cuda,
        )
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


def outline_of(nest: Any) -> Any:
    """A signature without the tensors' metas, as JSON that another process would make too."""
    if isinstance(nest, Tensor):
        return None
    if isinstance(nest, dict):
        return {"dict": [[repr(key), outline_of(value)] for key, value in nest.items()]}
    if isinstance(nest, tuple | list):
        return {type(nest).__name__: [outline_of(item) for item in nest]}
    return repr(nest)


def stored(result: Any) -> Any:
    """What `build` returned, as JSON. Containers of other classes become plain ones."""
    if isinstance(result, Result):
        return ["tensor"]
    if isinstance(result, dict):
        kind = "ordered" if isinstance(result, OrderedDict) else "dict"
        return [kind, [stored(key) for key in result], [stored(item) for item in result.values()]]
    if isinstance(result, tuple | list):
        items = [stored(item) for item in result]
        if hasattr(result, "_fields"):
            return ["named", type(result).__name__, result._fields, items]
        return ["list" if isinstance(result, list) else "tuple", items]
    return ["constant", _nests.encode(result, lambda *_: None, ("the graph's result",))]


def restored(node: Any) -> Any:
    """The reverse of `stored`."""
    match node:
        case ["tensor"]:
            return Result()
        case ["dict" | "ordered" as kind, keys, items]:
            pairs = zip(map(restored, keys), map(restored, items), strict=True)
            return dict(pairs) if kind == "dict" else OrderedDict(pairs)
        case ["named", name, fields, items]:
            return namedtuple(name, fields, rename=True)(*map(restored, items))
        case ["list" | "tuple" as kind, items]:
            return (list if kind == "list" else tuple)(map(restored, items))
    return _nests.decode(node[1])
