"""From samples to a batch of local tensors."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np

from plait import _C
from plait._core.pytree import is_named_tuple
from plait._ops.assembly import stack
from plait._ops.conversion import copy_of_array, from_numpy, is_shareable, local_copy
from plait._ops.dlpack import from_dlpack, is_foreign
from plait._tensor import Tensor


def _mapping_like(like: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    try:
        if not isinstance(like, MutableMapping):
            return type(like)(items)  # type: ignore[call-arg]
        result = copy.copy(like)  # This keeps whatever else a subclass holds.
        result.update(items)
        return result
    except TypeError:
        return items


def _sequence_like(like: Any, items: list[Any]) -> Any:
    """A plain tuple becomes a list, as in PyTorch."""
    if is_named_tuple(like):
        return type(like)(*items)
    try:
        return type(like)(items) if isinstance(like, MutableSequence) else items  # type: ignore[call-arg]
    except TypeError:
        return items


def default_convert(data: Any) -> Any:
    """The same tree, with tensors in the place of arrays of numbers."""
    if is_foreign(data):
        return from_dlpack(data)
    if isinstance(data, np.ndarray | np.generic) and data.dtype.kind in "biufc":
        array = np.asarray(data)
        is_shared = is_shareable(array) and array.flags.writeable
        return from_numpy(array) if is_shared else copy_of_array("default_convert", array, None)
    if isinstance(data, Mapping):
        return _mapping_like(data, {key: default_convert(each) for key, each in data.items()})
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return _sequence_like(data, [default_convert(each) for each in data])
    return data


def _check_alike(what: str, values: Sequence[Any]) -> None:
    for place, value in enumerate(values):
        if value != values[0]:
            raise RuntimeError(
                f"default_collate: sample 0 of the batch has {what} {values[0]}, but sample "
                f"{place} has {value}; make them equal, or pass a collate_fn"
            )


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks tensors, arrays and numbers along a new first axis, within dicts, lists and tuples.

    Python's floats become float64, and strings stay a sequence.
    """
    if not len(batch):
        raise IndexError("default_collate: the batch is empty")
    first = batch[0]
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, Tensor) or is_foreign(first):
        _check_alike("shape", [tuple(each.shape) for each in batch])
        return stack([default_convert(each) for each in batch])
    if isinstance(first, np.ndarray | np.generic):
        _check_alike("shape", [np.shape(each) for each in batch])
        joined = np.array(batch)
        if is_shareable(joined):
            return from_numpy(joined)
        return copy_of_array("default_collate", joined, None)
    if isinstance(first, int | float):
        dtype = _C.dtype.float64 if isinstance(first, float) else None
        return local_copy("default_collate", list(batch), dtype)
    if isinstance(first, Mapping):
        columns = {key: default_collate([each[key] for each in batch]) for key in first}
        return _mapping_like(first, columns)
    if isinstance(first, Sequence):
        _check_alike("length", [len(each) for each in batch])
        return _sequence_like(first, [default_collate(each) for each in zip(*batch, strict=True)])
    raise TypeError(
        f"default_collate: cannot batch a {type(first).__name__}; a sample must be made of "
        "tensors, arrays, numbers, strings, dicts, lists and tuples, or the loader needs a "
        "collate_fn"
    )
