"""The constructors that are named after a dtype, such as `LongTensor([1, 2])`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack, overload

from plait import _C
from plait._ops.creation import Options, typed_tensor

if TYPE_CHECKING:
    from plait._tensor import Tensor

__all__ = [
    "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor",
    "HalfTensor", "IntTensor", "LongTensor", "ShortTensor",
]  # fmt: skip


class TensorType:
    """Makes tensors of one dtype from data or sizes, and recognises them in `isinstance`."""

    def __init__(self, name: str, dtype: _C.dtype) -> None:
        self.name, self.dtype = f"plait.{name}Tensor", dtype

    def __call__(self, *args: Any, **options: Unpack[Options]) -> Tensor:
        return typed_tensor(self.dtype, args, options)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, _C.TensorBase) and value.dtype is self.dtype

    def __repr__(self) -> str:
        return self.name


BoolTensor = TensorType("Bool", _C.dtype.bool)
ByteTensor = TensorType("Byte", _C.dtype.uint8)
CharTensor = TensorType("Char", _C.dtype.int8)
ShortTensor = TensorType("Short", _C.dtype.int16)
IntTensor = TensorType("Int", _C.dtype.int32)
LongTensor = TensorType("Long", _C.dtype.int64)
HalfTensor = TensorType("Half", _C.dtype.float16)
BFloat16Tensor = TensorType("BFloat16", _C.dtype.bfloat16)
FloatTensor = TensorType("Float", _C.dtype.float32)
DoubleTensor = TensorType("Double", _C.dtype.float64)

_ALL = [each for each in list(globals().values()) if isinstance(each, TensorType)]


@overload
def type_or_cast(input: Tensor, dtype: None = None) -> str: ...
@overload
def type_or_cast(input: Tensor, dtype: _C.dtype | TensorType | str) -> Tensor: ...
def type_or_cast(input: Tensor, dtype: _C.dtype | TensorType | str | None = None) -> Any:
    """The name of the tensor's type, or, given a dtype, a type or its name, the tensor in that."""
    if dtype is None:
        return next(each.name for each in _ALL if each.dtype is input.dtype)
    for each in _ALL:
        if dtype in (each, each.dtype, each.name):
            return _C.cast(input, each.dtype)
    raise ValueError(f"type: {dtype!r} is neither a dtype nor one of {_ALL}")
