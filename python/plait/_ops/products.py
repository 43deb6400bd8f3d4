"""Products of vectors, matrices and tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from plait import _C
from plait._core import autocast
from plait._ops import reductions
from plait._ops.aliases import with_out
from plait._ops.arguments import Ints, Number, axis_of, check_tensor, deliver, ints_of
from plait._ops.assembly import take_diagonal
from plait._ops.pointwise import as_element

if TYPE_CHECKING:
    from plait._tensor import Tensor

__all__ = ["addmm", "baddbmm", "bmm", "dot", "matmul", "mm", "mv", "outer", "tensordot", "trace"]


def _check_axes(op: str, *expected: tuple[Tensor, int]) -> None:
    for x, ndim in expected:
        check_tensor(op, x)
        if x.ndim != ndim:
            raise RuntimeError(f"{op}: expected a tensor with {ndim} axes, not {tuple(x.shape)}")


def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The matrix product, over broadcast leading axes; a vector counts as a row or a column."""
    if out is None:
        return _C.matmul(input, other)
    return deliver("matmul", autocast.call_for_writing(_C.matmul, input, other), out)


def mm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The product of two matrices."""
    _check_axes("mm", (input, 2), (mat2, 2))
    return matmul(input, mat2, out=out)


def bmm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The products of two equally long batches of matrices."""
    _check_axes("bmm", (input, 3), (mat2, 3))
    if len(input) != len(mat2):
        raise RuntimeError(f"bmm: batches of {len(input)} and {len(mat2)}; matmul broadcasts")
    return matmul(input, mat2, out=out)


@with_out
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """The product of a matrix and a vector."""
    _check_axes("mv", (input, 2), (vec, 1))
    return _C.matmul(input, vec)


@with_out
def dot(input: Tensor, other: Tensor) -> Tensor:
    """The inner product of two vectors."""
    _check_axes("dot", (input, 1), (other, 1))
    return _C.matmul(input, other)


@with_out
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of all products of the elements of two vectors."""
    _check_axes("outer", (input, 1), (vec2, 1))
    return _C.reshape(input, (len(input), 1)) * vec2


def _add_product(op: str, input: Tensor, product: Tensor, beta: Number, alpha: Number) -> Tensor:
    if not autocast.dtypes_agree(input, product):
        raise RuntimeError(f"{op}: cannot add {input.dtype} to a product of {product.dtype}")
    addend = _C.expand(autocast.product_operand(input), product.shape)
    if alpha != 1:
        product = product * as_element(op, alpha, product.dtype)
    if beta == 0:  # Then even a NaN in `input` is left out.
        return product
    return product + (addend if beta == 1 else addend * as_element(op, beta, product.dtype))


@with_out
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """beta * input + alpha * mm(mat1, mat2)."""
    return _add_product("addmm", input, mm(mat1, mat2), beta, alpha)


@with_out
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """beta * input + alpha * bmm(batch1, batch2)."""
    return _add_product("baddbmm", input, bmm(batch1, batch2), beta, alpha)


def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Ints] = 2) -> Tensor:
    """Sums the last `dims` axes of `a` against the first of `b`, or two listed sets of axes."""
    if isinstance(dims, int):
        if not 0 <= dims <= min(a.ndim, b.ndim):
            raise RuntimeError(f"tensordot: cannot sum {dims} axes of {a.ndim} and {b.ndim}")
        return _C.dot(a, b, dims)
    left, right = dims
    summed_a = [axis_of("tensordot", a, dim) for dim in ints_of(left)]
    summed_b = [axis_of("tensordot", b, dim) for dim in ints_of(right)]
    if len(summed_a) != len(summed_b):
        raise RuntimeError(f"tensordot: the axes {left} and {right} do not pair up")
    a = _C.permute(a, [axis for axis in range(a.ndim) if axis not in summed_a] + summed_a)
    b = _C.permute(b, summed_b + [axis for axis in range(b.ndim) if axis not in summed_b])
    return _C.dot(a, b, len(summed_a))


def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    _check_axes("trace", (input, 2))
    return reductions.sum(take_diagonal(input))
