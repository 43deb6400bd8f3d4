"""A batch without its tensors' data, as JSON. Ranks compare treespecs, and rebuild the batch."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from plait._core.pytree import children, is_named_tuple
from plait._io import json_tree
from plait._job.errors import name_of_type, type_named
from plait._ops.dlpack import is_foreign
from plait._tensor import Tensor
from plait.utils.data._collate import default_convert

TreeSpec: TypeAlias = dict[str, Any]

_READ_WHOLE = "a collate_fn of your own gets the whole batch"


def _encoded(value: Any, path: str) -> json_tree.Node:
    try:
        return json_tree.encode(value, lambda *_: None)
    except TypeError:
        raise TypeError(
            f"DataLoader: {path} is or holds a {type(value).__name__} that cannot be part of a "
            "global batch; use tensors, numbers and strings in dicts, lists, tuples and dataclasses"
        ) from None


def _is_plain_value(value: Any) -> bool:
    return value is None or isinstance(value, str | bytes | int | float | np.generic)


def members_of(value: Any) -> tuple[str, dict[Any, Any]] | None:
    """The kind of a container and its items, or None for another value."""
    if isinstance(value, Mapping):
        return "dict", dict(value)
    if is_named_tuple(value):
        return "namedtuple", value._asdict()
    if isinstance(value, list | tuple):
        return "list" if isinstance(value, list) else "tuple", children(value)
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return "dataclass", {each.name: getattr(value, each.name) for each in fields if each.init}
    return None


def treespec_of(
    value: Any, rows: int | None, tensors: list[Tensor], path: str = "batch"
) -> TreeSpec:
    """Appends the tensors to `tensors`. `rows` is None if `value` is a whole batch."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "SU":
        value = value.tolist()
    if isinstance(value, np.ndarray) or is_foreign(value):
        value = default_convert(value)
    if isinstance(value, Tensor):
        if value.is_global:
            raise TypeError(f"DataLoader: {path} is global already; a dataset gives local tensors")
        shape = list(value.shape)
        if rows is not None and shape[:1] != [rows]:
            raise RuntimeError(
                f"DataLoader: {path} has shape {tuple(shape)}, but to be split it needs a row for "
                f"each of this rank's {rows} samples; {_READ_WHOLE}"
            )
        tensors.append(value)
        return {"kind": "tensor", "dtype": value.dtype.name, "shape": shape[rows is not None :]}
    if type(value) in (list, tuple) and len(value) == rows and all(map(_is_plain_value, value)):
        return {"kind": "rows", "value": _encoded(value, path)}
    if (found := members_of(value)) is None:
        return {"kind": "constant", "value": _encoded(value, path)}
    kind, members = found
    return {
        "kind": kind,
        "type": name_of_type(type(value)),
        "keys": [_encoded(key, path) for key in members],
        "items": [treespec_of(v, rows, tensors, f"{path}[{k!r}]") for k, v in members.items()],
    }


def _describe(spec: TreeSpec) -> str:
    match spec["kind"]:
        case "tensor":
            return f"a tensor of {spec['dtype']} and sizes {tuple(spec['shape'])}"
        case "rows":
            return "a value for each row"
        case "constant":
            return f"{json_tree.decode(spec['value'])!r:.100}"
    return f"a {spec['kind']} with the keys {spec['keys']!r:.200}"


def joined(specs: dict[int, TreeSpec], path: str = "batch") -> TreeSpec:
    """That of the whole batch, from those of its parts by rank, in the order of their rows."""
    (first_rank, first), *_ = specs.items()
    varying = "value" if first["kind"] == "rows" else "items"
    for rank, spec in specs.items():
        if json_tree.to_text(spec | {varying: None}) != json_tree.to_text(first | {varying: None}):
            raise RuntimeError(
                f"DataLoader: {path} is {_describe(first)} on rank {first_rank}, but "
                f"{_describe(spec)} on rank {rank}. Make the samples alike, or pad them: "
                f"{_READ_WHOLE}"
            )
    if first["kind"] == "rows":
        items = [item for each in specs.values() for item in each["value"]["items"]]
        return first | {"value": first["value"] | {"items": items}}
    items = [
        joined({rank: each["items"][place] for rank, each in specs.items()}, f"{path}[{key!r}]")
        for place, key in enumerate(first.get("keys", ()))
    ]
    return first | {"items": items}


def filled(spec: TreeSpec, next_tensor: Callable[[TreeSpec], Tensor]) -> Any:
    """The batch. A class that cannot be found by its name is replaced by a plain one like it."""
    if spec["kind"] == "tensor":
        return next_tensor(spec)
    if "value" in spec:
        return json_tree.decode(spec["value"])
    items = [filled(each, next_tensor) for each in spec["items"]]
    members = dict(zip(map(json_tree.decode, spec["keys"]), items, strict=True))
    kind = type_named(spec["type"])
    match spec["kind"]:
        case "dict":
            with contextlib.suppress(TypeError):
                return kind(members) if kind and issubclass(kind, Mapping) else members
            return members
        case "namedtuple":
            if kind and issubclass(kind, tuple):
                return kind(*items)
            return collections.namedtuple("Batch", list(members), rename=True)(*items)
        case "dataclass":
            is_found = hasattr(kind, "__dataclass_fields__")
            return kind(**members) if is_found else types.SimpleNamespace(**members)
    return items if spec["kind"] == "list" else tuple(items)
