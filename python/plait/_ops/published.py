"""The functions and methods of the ops that ops/elementwise.cpp publishes.

Type checkers and editors read published.pyi instead, which `make format` generates.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from plait import _C
from plait._ops.arguments import Operand
from plait._ops.in_place import direct

if TYPE_CHECKING:
    from plait._tensor import Tensor

__all__: list[str] = []


class Methods(_C.TensorBase):
    """The base of Tensor, which gives it these ops and their in-place forms."""

    __slots__ = ()


def _function(name: str, inputs: int, doc: str) -> Callable[..., Tensor]:
    primitive = _C.op(name)

    def unary(input: Tensor, *, out: Tensor | None = None) -> Tensor:
        return primitive(input, out=out)

    def binary(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
        return primitive(input, other, out=out)

    function = {1: unary, 2: binary}[inputs]
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


for _name, _inputs, _doc, _has_in_place in _C.published_ops():
    __all__ += [_name]
    globals()[_name] = _made = _function(_name, _inputs, _doc)
    setattr(Methods, _name, _made)
    if _has_in_place:
        setattr(Methods, f"{_name}_", direct(_made))
