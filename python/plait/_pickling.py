"""Copying and pickling tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

from numpy.typing import NDArray

from plait import _C
from plait._ops.conversion import copy_of_array, numpy

if TYPE_CHECKING:
    from plait._tensor import Tensor

_T = TypeVar("_T", bound="Tensor")


def leaf_of_type(cls: type[_T], source: Tensor, requires_grad: bool) -> _T:
    """A Tensor or a subclass on the memory of `source`, whatever its constructor takes."""
    result = cls.__new__(cls)
    _C.TensorBase.__init__(result, source)
    result.requires_grad = requires_grad
    return result


def reduce(x: Tensor) -> tuple[Any, ...]:
    """What pickle stores. A global tensor is stored whole, so all ranks have to take part."""
    layout = (x.placement.type, x.placement.ranks, x.sbp) if x.is_global else None
    stored = type(x), numpy(x), x.dtype.name, layout, x.requires_grad, x.is_cuda
    return restore, stored, vars(x) or None


def restore(
    cls: type[_T],
    values: NDArray[Any],
    dtype: str,
    layout: tuple[str, NDArray[Any], tuple[_C.sbp, ...]] | None,
    requires_grad: bool,
    is_cuda: bool,
) -> _T:
    """The tensor that `reduce` stored."""
    whole = copy_of_array("pickle", values, _C.dtype[dtype])
    if layout is not None:
        device_type, ranks, sbp = layout
        whole = _C.from_whole(whole, _C.placement(device_type, ranks), sbp)
    elif is_cuda:
        whole = _C.to_device(whole, True)
    return leaf_of_type(cls, whole, requires_grad)
