"""Convolution and pooling against PyTorch: values, gradients and refusals."""

import itertools

import numpy as np
import pytest
import torch

import plait as flow

TOLERANCES = {"float64": 1e-12, "float32": 2e-5}

# The shapes of the input and the weight, and the settings.
CONVOLUTIONS = [
    ((2, 3, 19, 18), (5, 3, 7, 7), {"stride": 2, "padding": 3}),
    ((2, 17, 9, 10), (18, 17, 3, 3), {"padding": 1}),
    ((2, 16, 7, 7), (32, 16, 3, 3), {"padding": "same"}),
    ((3, 16, 9, 9), (20, 16, 1, 1), {}),
    ((3, 16, 9, 9), (32, 16, 1, 1), {"stride": 2}),
    ((2, 8, 11, 9), (6, 8, 2, 3), {"stride": (3, 2), "padding": (0, 2), "dilation": (2, 3)}),
    ((2, 6, 7, 7), (9, 2, 3, 2), {"groups": 3, "padding": "valid"}),
    ((2, 19, 8, 8), (19, 1, 3, 3), {"groups": 19, "stride": 2, "padding": 1}),
    ((2, 4, 6, 6), (8, 1, 2, 4), {"groups": 4, "padding": "same"}),
    ((3, 6, 5), (2, 3, 2, 2), {}),
    ((0, 3, 6, 5), (2, 3, 2, 2), {}),
    ((2, 4, 13), (6, 2, 3), {"stride": 2, "padding": 2, "dilation": 2, "groups": 2}),
    ((4, 13), (3, 4, 4), {"padding": "same"}),
]


def results(fw, name, shapes, dtype, settings, order=1):
    """The outputs of a function, and its gradients up to `order`, as arrays."""
    random = np.random.default_rng(0)

    def draw(shape):
        return fw.tensor(random.standard_normal(tuple(shape)).astype(dtype))

    inputs = [draw(shape).requires_grad_() for shape in shapes]
    outputs = getattr(fw.nn.functional, name)(*inputs, **settings)
    seen = list(outputs) if isinstance(outputs, tuple) else [outputs]
    loss = (seen[0] * seen[0] * draw(seen[0].shape)).sum()
    for step in range(1, order + 1):
        grads = fw.autograd.grad(loss, inputs, create_graph=step < order)
        seen += grads
        loss = sum((grad * draw(grad.shape)).sum() for grad in grads)
    return [each.detach().numpy() for each in seen]


def check(name, shapes, dtype, settings, order=1):
    ours, theirs = (results(fw, name, shapes, dtype, settings, order) for fw in (flow, torch))
    for a, b in zip(ours, theirs, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), settings
        limit = TOLERANCES[dtype] * np.abs(b).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=limit, err_msg=str(settings))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("x", "weight", "settings"), CONVOLUTIONS)
def test_convolution_and_two_orders_of_gradients(x, weight, settings, dtype):
    name = f"conv{len(weight) - 2}d"
    # PyTorch has no second gradient for an empty batch.
    check(name, [x, weight], dtype, settings, order=1 if 0 in x else 2)
    check(name, [x, weight, weight[:1]], dtype, settings)


def windows(axes):
    sizes = [2, 3, (4, 3)] if axes == 2 else [2, 3, 4]
    for size, stride, padding, ceil_mode in itertools.product(
        sizes, [None, 1, 3], [0, 1], [False, True]
    ):
        yield {"kernel_size": size, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}


IMAGES = [(2, (2, 3, 9, 8)), (2, (3, 7, 10)), (2, (0, 3, 9, 8)), (1, (2, 3, 11)), (1, (3, 8))]


@pytest.mark.parametrize(("axes", "shape"), IMAGES)
def test_max_pool_with_indices(axes, shape):
    for window, dilation in itertools.product(windows(axes), [1, 2]):
        settings = {**window, "dilation": dilation, "return_indices": True}
        check(("max_pool1d", "max_pool2d")[axes - 1], [shape], "float32", settings)


@pytest.mark.parametrize(("axes", "shape"), IMAGES)
def test_avg_pool_with_each_divisor(axes, shape):
    divisors = [{}, {"count_include_pad": False}, {"divisor_override": 5}][: axes + 1]
    for window, divisor in itertools.product(windows(axes), divisors):
        settings = {**window, **divisor, "stride": window["stride"] or window["kernel_size"]}
        check(("avg_pool1d", "avg_pool2d")[axes - 1], [shape], "float64", settings, order=2)


@pytest.mark.parametrize(("axes", "shape"), IMAGES)
def test_adaptive_pools(axes, shape):
    average = ("adaptive_avg_pool1d", "adaptive_avg_pool2d")[axes - 1]
    largest = ("adaptive_max_pool1d", "adaptive_max_pool2d")[axes - 1]
    for size in [1, 3, 13, *([(5, None), (2, 7)] if axes == 2 else [])]:
        settings = {"output_size": size}
        check(average, [shape], "float64", settings, order=2)
        check(largest, [shape], "float32", {**settings, "return_indices": True})


@pytest.mark.parametrize(
    ("name", "shapes", "settings", "message"),
    [
        ("conv2d", [(1, 3, 5, 5), (2, 4, 3, 3)], {}, "to have 4 channels, but got 3"),
        ("conv2d", [(1, 3, 2, 5), (2, 3, 3, 3)], {}, "can't be greater than actual input size"),
        ("conv2d", [(5, 5), (2, 3, 3, 3)], {}, r"Expected 3D \(unbatched\) or 4D"),
        ("conv2d", [(1, 3, 5, 5), (2, 3, 3)], {}, "4D weight"),
        ("conv2d", [(1, 3, 5, 5), (2, 3, 3, 3), (3,)], {}, "bias to be 1-dimensional with 2"),
        ("conv2d", [(1, 4, 5, 5), (3, 2, 3, 3)], {"groups": 2}, "divide the 3 filters"),
        ("conv2d", [(1, 3, 5, 5), (2, 3, 3, 3)], {"groups": 0}, "groups must be positive"),
        ("conv2d", [(1, 3, 5, 5), (2, 3, 3, 3)], {"stride": 0}, "stride should be greater"),
        ("conv2d", [(1, 3, 5, 5), (2, 3, 3, 3)], {"padding": -1}, "padding should be non-negative"),
        ("conv2d", [(1, 3, 5, 5), (2, 3, 3, 3)], {"padding": "full"}, "Invalid padding string"),
        ("conv1d", [(1, 3, 5), (2, 3, 3)], {"padding": "same", "stride": 2}, "strided"),
        ("max_pool2d", [(1, 3, 5, 5)], {"kernel_size": 6}, "Output size is too small"),
        ("max_pool2d", [(1, 3, 5, 5)], {"kernel_size": 2, "padding": 2}, "at most half"),
        ("max_pool2d", [(1, 3, 5, 5)], {"kernel_size": (2, 2, 2)}, "kernel_size must be one int"),
        ("avg_pool2d", [(1, 3, 0, 5)], {"kernel_size": 1}, "non-zero height and width"),
        ("avg_pool2d", [(1, 3, 5, 5)], {"kernel_size": 2, "divisor_override": 0}, "not zero"),
        ("adaptive_avg_pool2d", [(1, 3, 5, 5)], {"output_size": -1}, "non-negative"),
    ],
)
def test_refuses_what_pytorch_refuses(name, shapes, settings, message):
    with pytest.raises(RuntimeError):
        results(torch, name, shapes, "float32", settings)
    with pytest.raises(RuntimeError, match=message):
        results(flow, name, shapes, "float32", settings)


def test_a_dilated_window_must_meet_the_image():
    with pytest.raises(RuntimeError, match="holds only padding"):
        flow.nn.functional.max_pool2d(flow.ones(1, 1, 1, 1), 2, padding=1, dilation=2)
