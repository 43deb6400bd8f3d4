"""Convolution and pooling. A 1-D function is the 2-D one on an image of height 1."""

from __future__ import annotations

from collections.abc import Sequence

from plait import _C
from plait._ops.arguments import Ints, check_tensor, ints_of
from plait._ops.assembly import pad
from plait._tensor import Tensor

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "avg_pool1d",
    "avg_pool2d",
    "conv1d",
    "conv2d",
    "max_pool1d",
    "max_pool2d",
]

_conv = _C.op("conv2d")
_max_pool = _C.op("max_pool2d")
_avg_pool = _C.op("avg_pool2d")
_adaptive_max_pool = _C.op("adaptive_max_pool2d")
_adaptive_avg_pool = _C.op("adaptive_avg_pool2d")


class _Call:
    """Brings the arguments of a call over one or two axes to the form of the 2-D primitives."""

    def __init__(self, kind: str, axes: int, input: Tensor) -> None:
        self.op = f"{kind}{axes}d"
        self.axes = axes
        check_tensor(self.op, input)
        if input.ndim not in (axes + 1, axes + 2):
            raise RuntimeError(
                f"{self.op}: Expected {axes + 1}D (unbatched) or {axes + 2}D (batched) input, "
                f"but got input of size {tuple(input.shape)}"
            )
        self.input = self.raised(input)

    def raised(self, x: Tensor) -> Tensor:
        return x.unsqueeze(-2) if self.axes == 1 else x

    def lowered(self, x: Tensor) -> Tensor:
        return x.squeeze(-2) if self.axes == 1 else x

    def pair(self, name: str, value: Ints, neutral: int = 1) -> tuple[int, ...]:
        """A setting for the height and the width. `neutral` is that of a missing height."""
        values = ints_of(value)
        if len(values) not in (1, self.axes):
            raise RuntimeError(
                f"{self.op}: {name} must be one int, or one for each axis of the window, "
                f"but got {values}"
            )
        return (neutral if self.axes == 1 else values[0], values[-1])

    def window(self, size: Ints, stride: Ints | None, padding: Ints) -> tuple[int, ...]:
        """A pooling's sizes, strides and paddings. With no stride, its windows abut."""
        sizes = self.pair("kernel_size", size)
        strides = sizes if stride is None or not ints_of(stride) else self.pair("stride", stride)
        return (*sizes, *strides, *self.pair("padding", padding, 0))

    def output_size(self, size: int | Sequence[int | None] | None) -> tuple[int, ...]:
        """An adaptive pooling's output, where None keeps the size of the input."""
        sizes = tuple(size) if isinstance(size, Sequence) else (size,) * self.axes
        if len(sizes) != self.axes:
            raise RuntimeError(f"{self.op}: output_size must have {self.axes} items, not {sizes}")
        wanted = (None, *sizes)[-2:]
        image = tuple(self.input.shape)[-2:]
        return tuple(own if new is None else new for new, own in zip(wanted, image, strict=True))

    def maxima(
        self, op: _C.Op, ints: Sequence[int], with_indices: bool
    ) -> Tensor | tuple[Tensor, Tensor]:
        values, indices = op.outputs(self.input, ints=ints)
        if with_indices:
            return self.lowered(values), self.lowered(indices)
        return self.lowered(values)


def _convolve(
    call: _Call,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
) -> Tensor:
    check_tensor(call.op, weight)
    if weight.ndim != call.axes + 2:
        raise RuntimeError(
            f"{call.op}: Expected a {call.axes + 2}D weight, but got size {tuple(weight.shape)}"
        )
    if bias is not None:
        check_tensor(call.op, bias)
        if tuple(bias.shape) != (weight.shape[0],):
            raise RuntimeError(
                f"{call.op}: Given weight of size {tuple(weight.shape)}, expected bias to be "
                f"1-dimensional with {weight.shape[0]} elements, but got size {tuple(bias.shape)}"
            )
    x, weight = call.input, call.raised(weight)
    strides, dilations = call.pair("stride", stride), call.pair("dilation", dilation)
    if not isinstance(padding, str):
        paddings = call.pair("padding", padding, 0)
    elif padding == "valid":
        paddings = (0, 0)
    elif padding != "same":
        raise RuntimeError(f'{call.op}: Invalid padding string {padding!r}; use "valid" or "same"')
    elif strides != (1, 1):
        raise RuntimeError(f"{call.op}: padding='same' is not supported for strided convolutions")
    else:
        height, width = (dilations[axis] * (weight.shape[2 + axis] - 1) for axis in range(2))
        paddings = (height // 2, width // 2)
        if height % 2 or width % 2:
            x = pad(x, (0, width % 2, 0, height % 2))
    operands = (x.unsqueeze(0) if x.ndim == 3 else x, weight, *(() if bias is None else (bias,)))
    y = _conv(*operands, ints=(*strides, *paddings, *dilations, groups))
    return call.lowered(y.squeeze(0) if x.ndim == 3 else y)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Correlates input[batch, channels, length] with weight[filters, channels / groups, size]."""
    return _convolve(_Call("conv", 1, input), weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Correlates input[batch, channels, h, w] with weight[filters, channels / groups, a, b]."""
    return _convolve(_Call("conv", 2, input), weight, bias, stride, padding, dilation, groups)


def max_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The maximum of each window along the last axis, and perhaps its index."""
    call = _Call("max_pool", 1, input)
    ints = (*call.window(kernel_size, stride, padding), ceil_mode, *call.pair("dilation", dilation))
    return call.maxima(_max_pool, ints, return_indices)


def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The maximum of each window, and perhaps its row-major index in the image."""
    call = _Call("max_pool", 2, input)
    ints = (*call.window(kernel_size, stride, padding), ceil_mode, *call.pair("dilation", dilation))
    return call.maxima(_max_pool, ints, return_indices)


def avg_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window along the last axis."""
    call = _Call("avg_pool", 1, input)
    ints = (*call.window(kernel_size, stride, padding), ceil_mode, count_include_pad, 0)
    return call.lowered(_avg_pool(call.input, ints=ints))


def avg_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window, or its sum over `divisor_override`."""
    call = _Call("avg_pool", 2, input)
    if divisor_override == 0:
        raise RuntimeError("avg_pool2d: divisor must be not zero")
    window = call.window(kernel_size, stride, padding)
    return _avg_pool(input, ints=(*window, ceil_mode, count_include_pad, divisor_override or 0))


def adaptive_avg_pool1d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """The means of `output_size` windows that cover the last axis."""
    call = _Call("adaptive_avg_pool", 1, input)
    return call.lowered(_adaptive_avg_pool(call.input, ints=call.output_size(output_size)))


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None] | None) -> Tensor:
    """The means of a grid of `output_size` windows that cover the image."""
    call = _Call("adaptive_avg_pool", 2, input)
    return _adaptive_avg_pool(input, ints=call.output_size(output_size))


def adaptive_max_pool1d(
    input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """The maxima of `output_size` windows that cover the last axis."""
    call = _Call("adaptive_max_pool", 1, input)
    return call.maxima(_adaptive_max_pool, call.output_size(output_size), return_indices)


def adaptive_max_pool2d(
    input: Tensor, output_size: int | Sequence[int | None] | None, return_indices: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """The maxima of a grid of `output_size` windows that cover the image."""
    call = _Call("adaptive_max_pool", 2, input)
    return call.maxima(_adaptive_max_pool, call.output_size(output_size), return_indices)
