"""Nested containers and plain values as JSON, so that saving them needs no pickle.

None, bools, integers, finite floats and strings stand for themselves. Any other value is an object
with a "kind", and a container lists what it holds under "items".
"""

from __future__ import annotations

import base64
import json
import math
import re
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from plait._C import MOST_JSON_VALUES

Node: TypeAlias = Any
Special: TypeAlias = Callable[[Any, "Path"], Node | None]
Path: TypeAlias = tuple[Any, ...]

DEEPEST = 64
_NUMERIC = "biufc"
_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)


def dotted(path: Path) -> str:
    """The keys and positions that lead to a value, as one name."""
    return ".".join(map(str, path)).encode(errors="backslashreplace").decode()


def unused_name(name: str, taken: Container[str]) -> str:
    """`name`, numbered if need be: {"a.b": x} and {"a": {"b": y}} can meet in one tree."""
    candidate, number = name, 1
    while candidate in taken or candidate == "__metadata__":
        number += 1
        candidate = f"{name}#{number}"
    return candidate


def encode(value: Any, special: Special, path: Path = ()) -> Node:
    """`special` gives the node of a value that it knows, such as a tensor, and None otherwise."""
    if len(path) > DEEPEST:
        raise ValueError(f"{dotted(path[:4])!r} holds itself, or nests deeper than {DEEPEST}")
    if (node := special(value, path)) is not None:
        return node
    if isinstance(value, Mapping):
        return {
            "kind": "dict",
            "keys": [encode(key, lambda *_: None, path) for key in value],
            "items": [encode(item, special, (*path, key)) for key, item in value.items()],
        }
    if isinstance(value, list | tuple):
        items = [encode(item, special, (*path, i)) for i, item in enumerate(value)]
        return {"kind": "list" if isinstance(value, list) else "tuple", "items": items}
    return _encode_leaf(value.item() if isinstance(value, np.generic) else value, path)


def _encode_leaf(value: Any, path: Path) -> Node:
    if isinstance(value, float) and not math.isfinite(value):
        return {"kind": "float", "text": str(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, complex):
        return {"kind": "complex", "text": str(value)}
    if isinstance(value, bytes | bytearray):
        return {"kind": "bytes", "text": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray) and value.dtype.kind in _NUMERIC:
        text = base64.b64encode(value.tobytes()).decode()
        return {"kind": "array", "dtype": value.dtype.str, "shape": [*value.shape], "text": text}
    advice = "; save its state_dict()" if hasattr(value, "state_dict") else ""
    raise TypeError(
        f"cannot save the {type(value).__name__} at {dotted(path)!r}: nothing is pickled, so only "
        f"tensors, arrays, numbers, strings, bytes, None, dicts, lists and tuples can be{advice}"
    )


def kind_of(node: Node) -> str | None:
    """None for a value that stands for itself."""
    return node["kind"] if isinstance(node, dict) else None


def items_of(node: Node) -> list[Node]:
    """What a container holds; nothing for a leaf."""
    return node.get("items", []) if isinstance(node, dict) else []


def members_of(node: Node) -> dict[Any, Node]:
    """The items of a container by key, or by position."""
    if kind_of(node) != "dict":
        return dict(enumerate(items_of(node)))
    return dict(zip(map(decode, node["keys"]), node["items"], strict=True))


def rebuilt(node: Node, members: dict[Any, Any]) -> Any:
    """A container of the node's kind."""
    if node["kind"] == "dict":
        return members
    return list(members.values()) if node["kind"] == "list" else tuple(members.values())


def is_container(node: Node) -> bool:
    """Whether it is a dict, a list or a tuple."""
    return kind_of(node) in ("dict", "list", "tuple")


def walk(node: Node) -> Iterator[Node]:
    """The node and all that it holds."""
    yield node
    for item in items_of(node):
        yield from walk(item)


def decode(node: Node, tensor_named: Callable[[str], Any] | None = None) -> Any:
    """The value that `encode` was given. Subclasses of containers come back as their bases."""
    match kind_of(node):
        case None:
            return node
        case "dict" | "list" | "tuple":
            members = members_of(node)
            return rebuilt(node, {key: decode(members[key], tensor_named) for key in members})
        case "tensor" if tensor_named is not None:
            return tensor_named(node["name"])
        case "float":
            return float(node["text"])
        case "complex":
            return complex(node["text"])
        case "bytes":
            return base64.b64decode(node["text"], validate=True)
        case "array" if np.dtype(node["dtype"]).kind in _NUMERIC:
            values = np.frombuffer(base64.b64decode(node["text"], validate=True), node["dtype"])
            return values.reshape(node["shape"]).copy()
    raise ValueError(f"a value has the unexpected kind {node['kind']!r:.100}")


def to_text(node: Node) -> str:
    """JSON in ASCII. Equal texts mean equal values, where `==` would confuse 1, 1.0 and True."""
    return json.dumps(node, separators=(",", ":"))


def check_size(text: str) -> None:
    """A value takes more memory than its text, so the length of the text is not limit enough."""

    def count_values(source: str) -> int:
        return sum(map(source.count, ",[{"))

    # Most texts pass even if what is inside their strings is counted.
    if count_values(text) <= MOST_JSON_VALUES:
        return
    if count_values(_STRING.sub("", text)) > MOST_JSON_VALUES:
        raise ValueError(
            f"its structure has more than {MOST_JSON_VALUES} values; a long list of numbers is "
            "better saved as a tensor or a NumPy array"
        )


def from_text(text: str, tensor_names: Container[str]) -> Node:
    """Parses a tree from a file. A ValueError unless every node is well formed."""
    check_size(text)
    try:
        root = json.loads(text)
        for node in walk(root):
            _check(node, tensor_names)
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"its structure is malformed: {error!r:.200}") from None
    return root


def _check(node: Node, tensor_names: Container[str]) -> None:
    match node:
        case {"kind": "dict" | "list" | "tuple", "items": list()}:
            members_of(node)
        case {"kind": "object", "items": [_]} | {"kind": "by_rank", "items": [_, *_]}:
            pass
        case {"kind": "generator", "state": [int(), int(), int(), int()] as words}:
            np.array(words, np.uint64)
        case {"kind": "tensor", "name": str(name)}:
            if name not in tensor_names:
                raise ValueError(f"there is no tensor {name}")
        case _:
            decode(node)
