"""What NumPy's functions and operators do when they meet a tensor."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from plait import _C
from plait._ops.creation import data_beside

if TYPE_CHECKING:
    from plait._tensor import Tensor

_OPERATORS: dict[np.ufunc, Callable[[Any, Any], Any]] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul,
    np.divide: operator.truediv, np.floor_divide: operator.floordiv, np.remainder: operator.mod,
    np.power: operator.pow, np.matmul: operator.matmul,
    np.equal: operator.eq, np.not_equal: operator.ne, np.less: operator.lt,
    np.less_equal: operator.le, np.greater: operator.gt, np.greater_equal: operator.ge,
    np.bitwise_and: operator.and_, np.bitwise_or: operator.or_, np.bitwise_xor: operator.xor,
    np.left_shift: operator.lshift, np.right_shift: operator.rshift,
}  # fmt: skip


def _operand(tensor: Tensor, value: Any) -> Any:
    if value is tensor:
        return value
    return data_beside("an operator", tensor, value) if value.ndim else value.item()


def _as_array(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, _C.TensorBase) else value


def apply(tensor: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    """An operator between a tensor and an array gives a tensor, so that no gradient is lost.

    Any other ufunc works on the tensor's values, and gives an array.
    """
    is_operator = ufunc in _OPERATORS and method == "__call__" and not kwargs
    arrays = (each for each in inputs if isinstance(each, np.ndarray | np.generic))
    if is_operator and any(each.dtype.kind in "biuf" for each in arrays):
        return _OPERATORS[ufunc](*(_operand(tensor, each) for each in inputs))
    targets = inputs[:1] if method == "at" else kwargs.get("out", ())
    if any(isinstance(each, _C.TensorBase) for each in targets):
        return NotImplemented
    options = {name: _as_array(value) for name, value in kwargs.items()}
    return getattr(ufunc, method)(*map(_as_array, inputs), **options)
