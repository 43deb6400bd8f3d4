"""Linear maps, embeddings, dropout and changes of shape."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

from plait import _C
from plait._device import DeviceLike
from plait._ops.arguments import Ints
from plait._ops.layouts import positions
from plait._tensor import Tensor
from plait.nn import functional as F
from plait.nn import init
from plait.nn.functional._layers import check_probability
from plait.nn.modules._layer import Layer, new_parameter
from plait.nn.parameter import Parameter

__all__ = [
    "ConstantPad2d", "Dropout", "Dropout1d", "Dropout2d", "Embedding", "Flatten", "Identity",
    "Linear", "Unflatten", "ZeroPad2d",
]  # fmt: skip


class Identity(Layer):
    """Returns its input. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> Tensor:
        return input


def reset_linear(weight: Tensor, bias: Tensor | None) -> None:
    """Fills a layer's parameters evenly within 1 / sqrt(fan-in) of zero."""
    fan_in = weight.shape[1:].numel()
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    init.uniform_(weight, -bound, bound)
    if bias is not None:
        init.uniform_(bias, -bound, bound)


class Linear(Layer):
    """input @ weight.T + bias."""

    _settings = ("in_features", "out_features", "bias")
    bias: Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: _C.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = new_parameter((out_features, in_features), device, dtype)
        self.register_parameter(
            "bias", new_parameter((out_features,), device, dtype) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws new initial values."""
        reset_linear(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return _C.linear(input, self.weight, self.bias)


class Embedding(Layer):
    """A table of vectors, looked up by index. The row `padding_idx` is zero and is not trained."""

    _settings = ("num_embeddings", "embedding_dim", "padding_idx")

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        *,
        device: DeviceLike | None = None,
        dtype: _C.dtype | None = None,
    ) -> None:
        super().__init__()
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise AssertionError(f"Embedding: padding_idx {padding_idx} is not among its rows")
        self.num_embeddings, self.embedding_dim = shape = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        if _weight is None:
            self.weight = new_parameter(shape, device, dtype)
            self.reset_parameters()
        elif _weight.shape == shape:
            self.weight = Parameter(_weight.to(device, dtype))
        else:
            raise AssertionError(f"Embedding: the weight has {tuple(_weight.shape)}, not {shape}")

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, freeze: bool = True, *args: Any, **kwargs: Any
    ) -> Self:
        """A table on the memory of a matrix. The other arguments start at `padding_idx`."""
        if embeddings.ndim != 2:
            raise AssertionError(f"from_pretrained: {tuple(embeddings.shape)} is no matrix")
        rows, columns = embeddings.shape
        kwargs["_weight"] = embeddings
        return cls(rows, columns, *args, **kwargs).requires_grad_(not freeze)

    def reset_parameters(self) -> None:
        """Draws new initial values."""
        table = init.normal_(self.weight).detach()
        if self.padding_idx is not None:
            table.masked_fill_(positions(table, len(table), trailing=1) == self.padding_idx, 0)

    def forward(self, input: Tensor) -> Tensor:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return F.embedding(input, self.weight, self.padding_idx, *options)


class _Dropout(Layer):
    _settings = ("p", "inplace")

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        check_probability(type(self).__name__, p)
        self.p, self.inplace = p, inplace


class Dropout(_Dropout):
    """In training, zeroes each element with probability `p` and scales the others up."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)


class Dropout1d(_Dropout):
    """Dropout of whole channels of sequences."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(_Dropout):
    """Dropout of whole channels of images."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout2d(input, self.p, self.training, self.inplace)


class Flatten(Layer):
    """Merges a range of axes, by default all but the batch."""

    _settings = ("start_dim", "end_dim")

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)


class Unflatten(Layer):
    """Turns one axis into several."""

    _settings = ("dim", "unflattened_size")

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)


class ConstantPad2d(Layer):
    """Surrounds images with a value: equally, or by (left, right, top, bottom)."""

    _settings = ("padding", "value")

    def __init__(self, padding: Ints, value: float) -> None:
        super().__init__()
        self.padding = tuple(padding) if isinstance(padding, Iterable) else (padding,) * 4
        self.value = value

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, value=self.value)


class ZeroPad2d(ConstantPad2d):
    """Surrounds images with zeros."""

    def __init__(self, padding: Ints) -> None:
        super().__init__(padding, 0.0)
