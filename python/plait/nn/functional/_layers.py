"""Linear maps, embeddings, dropout and attention."""

from __future__ import annotations

import math
from typing import Any

from plait import _C
from plait import ops as prim
from plait._core import autocast
from plait._ops.arguments import broadcast_shapes, check_floating, check_tensor, widened
from plait._ops.assembly import diagonal_offsets
from plait._ops.in_place import overwrite
from plait._ops.indexing import long_indices
from plait._ops.layouts import constant, without_partial
from plait._tensor import Tensor
from plait.autograd import Function

__all__ = [
    "dropout",
    "dropout1d",
    "dropout2d",
    "embedding",
    "linear",
    "scaled_dot_product_attention",
]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias."""
    return _C.linear(input, weight, bias)


class _DivideGradient(Function):
    @staticmethod
    def forward(ctx: Any, *args: Tensor) -> Tensor:
        x, ctx.divisor = args
        return prim.clone(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0] / ctx.divisor, None


def _uses_of_rows(indices: Tensor, table: Tensor) -> Tensor:
    """A column that says how often each row of the table is named."""
    zeros = constant(table, 0, table.shape[:1], _C.dtype.int64)
    ones = constant(table, 1, indices.shape, _C.dtype.int64)
    return without_partial(prim.index_add(ones, indices, zeros, axes=(0,))).unsqueeze(-1)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` at the indices in `input`. The row `padding_idx` gets no gradient.

    Those of them that are longer than `max_norm` are first shortened, in place.
    """
    check_tensor("embedding", weight)
    if sparse:
        raise RuntimeError("embedding: plait has no sparse tensors; leave sparse out")
    if weight.ndim != 2:
        raise RuntimeError(f"embedding: the weight must be a matrix, not {tuple(weight.shape)}")
    indices = long_indices("embedding", input)
    if padding_idx is not None and not -len(weight) <= padding_idx < len(weight):
        raise AssertionError(
            f"embedding: padding_idx {padding_idx} is not among {len(weight)} rows"
        )
    if max_norm is not None:
        table = weight.detach()
        norms = widened(table).norm(norm_type, 1, keepdim=True)
        is_long = (_uses_of_rows(indices, table) > 0) & (norms > max_norm)
        table.mul_(prim.where(is_long, max_norm / (norms + 1e-7), 1.0))
    rows = prim.embedding(indices, weight, axes=(0,))
    if scale_grad_by_freq and rows.requires_grad:
        uses = prim.embedding(indices, _uses_of_rows(indices, weight), axes=(0,))
        rows = _DivideGradient.apply(rows, uses)
    if padding_idx is None or not rows.requires_grad:
        return rows
    rows = without_partial(rows)
    return prim.where((indices == padding_idx % len(weight)).unsqueeze(-1), rows.detach(), rows)


def check_probability(op: str, p: float) -> None:
    """Raises ValueError unless 0 <= p <= 1."""
    if not 0 <= p <= 1:
        raise ValueError(f"{op}: the probability must lie in [0, 1], not {p}")


def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    generator: _C.Generator | None = None,
) -> Tensor:
    """Zeroes each element with probability `p`, and scales the others by 1 / (1 - p)."""
    check_probability("dropout", p)
    if not training or p == 0:
        return input
    if inplace:
        return overwrite(dropout, input, p, generator=generator)
    return _C.dropout(input, p, generator)


def _drop_channels(
    op: str, input: Tensor, kept_axes: int, p: float, training: bool, inplace: bool
) -> Tensor:
    check_probability(op, p)
    if input.ndim < 2:
        raise RuntimeError(f"{op}: shape {tuple(input.shape)} has no channels")
    if not training or p == 0:
        return input
    shape = input.shape[:kept_axes] + (1,) * (input.ndim - kept_axes)
    factors = _C.dropout(constant(input, 1, shape), p, None)
    return prim.mul(input, factors, out=input if inplace else None)


def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels of [batch,] channels, length."""
    return _drop_channels("dropout1d", input, min(input.ndim - 1, 2), p, training, inplace)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels of batch, channels, height, width."""
    return _drop_channels("dropout2d", input, 2, p, training, inplace)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(scale * query @ key.mT + mask) @ value, over [..., tokens, features].

    A bool mask says which keys a query may see. With `enable_gqa`, groups of query heads share one
    head of the keys and values.
    """
    op = "scaled_dot_product_attention"
    check_floating(op, query)
    shapes = tuple(query.shape), tuple(key.shape), tuple(value.shape)
    if min(map(len, shapes)) < (3 if enable_gqa else 2):
        raise RuntimeError(f"{op}: the shapes {shapes} have too few axes")
    if not 0 <= dropout_p <= 1:
        raise RuntimeError(f"{op}: dropout_p must lie in [0, 1], not {dropout_p}")
    if scale is None:
        scale = 1 / math.sqrt(shapes[0][-1] or 1)

    if not shapes[0][:-2] == shapes[1][:-2] == shapes[2][:-2]:
        if enable_gqa:
            heads = query.shape[-3]
            if heads % key.shape[-3] or heads % value.shape[-3]:
                raise RuntimeError(f"{op}: the heads of {shapes} do not form groups")
            key, value = (x.repeat_interleave(heads // x.shape[-3], -3) for x in (key, value))
        leading = broadcast_shapes(*(x.shape[:-2] for x in (query, key, value)))
        query, key, value = (_C.expand(x, (*leading, *x.shape[-2:])) for x in (query, key, value))
    if attn_mask is None:
        return _C.attention(query, key, value, scale, is_causal, dropout_p)

    if not (autocast.dtypes_agree(query, key) and autocast.dtypes_agree(query, value)):
        raise RuntimeError(f"{op}: the dtypes differ: {query.dtype}, {key.dtype}, {value.dtype}")
    if attn_mask.dtype not in (_C.dtype.bool, _C.dtype.float32) and not autocast.dtypes_agree(
        attn_mask, query
    ):
        raise RuntimeError(f"{op}: the mask must be bool or {query.dtype}, not {attn_mask.dtype}")
    query, key, value = map(autocast.product_operand, (query, key, value))
    # As in the fused kernel, the scores are float32: they could overflow in 16 bits.
    with autocast.disabled():
        weights = _masked_weights(widened(query) @ widened(key).mT * scale, attn_mask, is_causal)
        return _C.cast(dropout(weights, dropout_p) @ widened(value), query.dtype)


def _masked_weights(scores: Tensor, mask: Tensor, is_causal: bool) -> Tensor:
    if broadcast_shapes(scores.shape, mask.shape) != scores.shape:
        raise RuntimeError(
            f"scaled_dot_product_attention: a mask of shape {tuple(mask.shape)} does not fit "
            f"scores of shape {tuple(scores.shape)}"
        )
    scores = prim.where(mask, scores, -math.inf) if mask.dtype is _C.dtype.bool else scores + mask
    if is_causal:
        scores = prim.where(diagonal_offsets("attention", scores) > 0, -math.inf, scores)
    # A query that sees no key gets zeros, where a plain softmax would give NaN.
    is_blind = prim.amax(scores.detach(), axes=(-1,)) == -math.inf
    return prim.where(is_blind, 0.0, prim.softmax(prim.where(is_blind, 0.0, scores)))
