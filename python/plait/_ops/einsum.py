"""Einstein summation, as products of two operands at a time from left to right."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from plait import _C
from plait._ops import reductions
from plait._ops.arguments import check_tensor
from plait._ops.assembly import take_diagonal

if TYPE_CHECKING:
    from plait._tensor import Tensor

__all__ = ["einsum"]


class _Term(NamedTuple):
    """A tensor with a label for each axis: a letter, or a number for an axis of the ellipsis."""

    tensor: Tensor
    labels: list[str]

    def ordered(self, labels: Sequence[str]) -> Tensor:
        return _C.permute(self.tensor, [self.labels.index(label) for label in labels])

    def keeping(self, wanted: Collection[str]) -> _Term:
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in wanted)
        if not axes:
            return self
        total = reductions.sum(self.tensor, axes)
        return _Term(total, [label for label in self.labels if label in wanted])

    def without_repeats(self) -> _Term:
        for label in self.labels:
            same = [axis for axis, each in enumerate(self.labels) if each == label][:2]
            if len(same) == 2:
                rest = [axis for axis in range(len(self.labels)) if axis not in same]
                square = _C.permute(self.tensor, rest + same)
                if square.shape[-1] != square.shape[-2]:
                    raise RuntimeError(f"einsum: {label!r} names axes of two sizes in one operand")
                labels = [*(self.labels[axis] for axis in rest), label]
                return _Term(take_diagonal(square), labels).without_repeats()
        return self


def _labels(subscripts: str, ellipsis_axes: int) -> list[str]:
    before, dots, after = subscripts.partition("...")
    # Counted from the end, so that the axes of different ellipses broadcast.
    return [*before, *(map(str, range(ellipsis_axes, 0, -1)) if dots else ()), *after]


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[_Term], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    inputs = left.split(",")
    if not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", each) for each in (*inputs, right)):
        raise RuntimeError(f"einsum: {equation!r} may hold only letters and one ... an operand")
    if len(inputs) != len(operands):
        raise RuntimeError(f"einsum: {equation!r} does not describe {len(operands)} operands")
    terms, widest = [], 0
    for subscripts, x in zip(inputs, operands, strict=True):
        check_tensor("einsum", x)
        spare = x.ndim - len(subscripts.replace(".", ""))
        labels = _labels(subscripts, spare)
        if len(labels) != x.ndim:
            raise RuntimeError(f"einsum: {subscripts!r} does not describe shape {tuple(x.shape)}")
        terms.append(_Term(x, labels).without_repeats())
        widest = max(widest, spare)
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    output = _labels(right, widest)
    if len(set(output)) != len(output) or not all(c in left for c in output if c.isalpha()):
        raise RuntimeError(f"einsum: each output letter of {equation!r} must be an input's, once")
    return terms, output


def _broadcast(terms: list[_Term]) -> list[_Term]:
    sizes: dict[str, int] = {}
    for term in terms:
        for label, size in zip(term.labels, term.tensor.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                raise RuntimeError(f"einsum: {label!r} has the sizes {sizes[label]} and {size}")
    return [_Term(_C.expand(x, [sizes[label] for label in labels]), labels) for x, labels in terms]


def _contract(a: _Term, b: _Term, wanted: set[str]) -> _Term:
    a, b = a.keeping(wanted.union(b.labels)), b.keeping(wanted.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in wanted]
    summed = [label for label in a.labels if label in b.labels and label not in wanted]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    left, right = a.ordered(batch + rows + summed), b.ordered(batch + summed + columns)
    if not left.dtype.is_floating_point and _C.dtype.int64 in (left.dtype, right.dtype):
        # Summing an axis of one operand has widened it.
        left, right = (_C.cast(x, _C.result_type(left, right)) for x in (left, right))
    labels = batch + rows + columns
    if summed and not batch:
        return _Term(_C.dot(left, right, len(summed)), labels)

    leading = left.shape[: len(batch)]
    heights = left.shape[len(batch) : len(batch) + len(rows)]
    widths = right.shape[len(batch) + len(summed) :]
    if not summed:
        left = _C.reshape(left, (*leading, *heights, *[1] * len(widths)))
        return _Term(left * _C.reshape(right, (*leading, *[1] * len(heights), *widths)), labels)
    depth = math.prod(left.shape[len(batch) + len(rows) :])
    left = _C.reshape(left, (*leading, heights.numel(), depth))
    right = _C.reshape(right, (*leading, depth, widths.numel()))
    return _Term(_C.reshape(_C.matmul(left, right), (*leading, *heights, *widths)), labels)


def einsum(equation: str, *operands: Tensor | Sequence[Tensor]) -> Tensor:
    """Sums of products in Einstein's notation, such as "bij,bjk->bik"."""
    tensors = [x for each in operands for x in (each if isinstance(each, Sequence) else [each])]
    terms, output = _parse(equation, tensors)
    result, *rest = _broadcast(terms)
    while rest:
        term, *rest = rest
        result = _contract(result, term, set(output).union(*(each.labels for each in rest)))
    return result.keeping(output).ordered(output)
