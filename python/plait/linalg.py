"""Norms, under the names of `torch.linalg`."""

from __future__ import annotations

import math

from plait import _C
from plait._ops import reductions
from plait._ops.arguments import Ints, axes_of, ints_of
from plait._ops.products import matmul
from plait._tensor import Tensor

__all__ = ["matmul", "matrix_norm", "norm", "vector_norm"]


def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: _C.dtype | None = None,
) -> Tensor:
    """The norm of the elements along `dim`, taken as one vector."""
    return reductions.norm(x, ord, dim, keepdim, dtype=dtype)


def matrix_norm(
    input: Tensor,
    ord: float | str = "fro",
    dim: Ints = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: _C.dtype | None = None,
) -> Tensor:
    """The Frobenius norm, or the extreme column sum (`ord` 1, -1) or row sum (inf, -inf)."""
    if input.ndim < 2 or len(ints_of(dim)) != 2:
        raise RuntimeError(f"matrix_norm: dim={dim} names no matrices in {tuple(input.shape)}")
    axes = axes_of("matrix_norm", input, dim)
    if ord == "fro":
        return reductions.norm(input, 2, axes, keepdim, dtype=dtype)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise RuntimeError(f'matrix_norm: ord is "fro", 1, -1, inf or -inf, not {ord!r}')
    summed, compared = axes if abs(ord) == 1 else reversed(axes)
    totals = reductions.norm(input, 1, summed, keepdim=True, dtype=dtype)
    extreme = (reductions.amax if ord > 0 else reductions.amin)(totals, compared, keepdim=True)
    return reductions.drop_axes(extreme, axes, keepdim)


def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: _C.dtype | None = None,
) -> Tensor:
    """`vector_norm` over one axis, or `matrix_norm` over two; without `ord`, the 2-norm."""
    axes = axes_of("norm", input, dim)
    if ord is None or (len(axes) == 1 and not isinstance(ord, str)):
        return reductions.norm(input, ord, dim, keepdim, dtype=dtype)
    return matrix_norm(input, ord, axes, keepdim, dtype=dtype)
