"""Every primitive, on every way to cut its inputs, against the one-process result."""

import itertools
import math
import random

import numpy as np
import pytest

import plait as flow
from ops.samples import SAMPLES, real
from plait import _C
from plait.sbp import broadcast, partial_sum
from support.on_ranks import as_test, scenario
from support.spread import sbps_for, short_fractions, spread

MOST_COMBINATIONS = 100
DRAWS_ON_A_GRID = 24


def test_every_op_has_samples():
    assert sorted(SAMPLES) == [op.name for op in _C.all_ops()]
    assert all(SAMPLES.values())


def choices_along_one_axis(inputs, draw):
    """All of them, or if they are too many, a part that still leads to every signature."""
    options = [sbps_for(x.ndim) for x in inputs]
    if math.prod(map(len, options)) <= MOST_COMBINATIONS:
        return list(itertools.product(*options))
    alone = [
        tuple(sbp if j == i else rest for j in range(len(inputs)))
        for i, sbps in enumerate(options)
        for sbp in sbps
        for rest in (broadcast, partial_sum)
    ]
    return alone + [tuple(map(draw.choice, options)) for _ in range(20)]


def layouts_on(placement, inputs, draw):
    choices = choices_along_one_axis(inputs, draw)
    if placement.ranks.ndim == 1:
        return [[(sbp,) for sbp in choice] for choice in choices]
    nested = [(choice, choice) for choice in choices if sum(s != broadcast for s in choice) == 1]
    mixed = [(draw.choice(choices), draw.choice(choices)) for _ in range(DRAWS_ON_A_GRID)]
    return [list(zip(outer, inner, strict=True)) for outer, inner in nested + mixed]


def evaluate(function, inputs, differentiable, place_gradient):
    """The outputs, and then the gradients of the floating inputs."""
    leaves = [x.requires_grad_() for x in inputs if differentiable and x.is_floating_point()]
    outputs = function(*inputs)
    results = [y.numpy() for y in outputs]
    if outputs[0].requires_grad:
        weights = short_fractions(np.random.default_rng(1), outputs[0].shape)
        outputs[0].backward(place_gradient(weights.astype(results[0].dtype)))
        assert all(x.grad is None or x.is_local or x.grad.sbp == x.sbp for x in leaves)
        results += [None if x.grad is None else x.grad.numpy() for x in leaves]
    return results


def check(name, function, arrays, differentiable, placement):
    draw = random.Random(name)
    expected = evaluate(function, list(map(flow.tensor, arrays)), differentiable, flow.tensor)

    def place_gradient(array):
        sbps = [draw.choice(sbps_for(array.ndim)) for _ in placement.ranks.shape]
        return spread(array, placement, sbps)

    for layouts in layouts_on(placement, arrays, draw):
        inputs = [spread(x, placement, layouts[i], seed=i) for i, x in enumerate(arrays)]
        results = evaluate(function, inputs, differentiable, place_gradient)
        for ours, theirs in zip(results, expected, strict=True):
            where = f"{name} of {[x.shape for x in arrays]} as {layouts}"
            if theirs is None or theirs.dtype.kind != "f":
                np.testing.assert_array_equal(ours, theirs, where, strict=True)
            else:
                np.testing.assert_allclose(ours, theirs, 1e-11, 1e-11, err_msg=where, strict=True)


def check_all(placement):
    for op in _C.all_ops():
        for sample in SAMPLES[op.name]:

            def function(*inputs, op=op, sample=sample):
                if sample.through:
                    return (sample.through(*inputs),)
                return op.outputs(*inputs, **sample.options)

            check(op.name, function, sample.inputs, op.has_gradient, placement)


@scenario(4)
def on_a_line_that_leaves_a_rank_out():
    check_all(flow.placement("cpu", [2, 0, 3]))


@scenario(4)
def on_a_grid():
    check_all(flow.placement("cpu", [[0, 1], [2, 3]]))


@scenario(4)
def a_wrong_rule_is_caught():
    def check_softmax(rule):
        softmax = flow.custom_op(rule)(lambda x: x.softmax(-1))
        check("softmax", lambda x: (softmax(x),), [real(5, 6)], True, flow.placement.all("cpu"))

    check_softmax("m d! -> m d")
    with pytest.raises(AssertionError, match=r"softmax of \[\(5, 6\)\] as .*split\(dim=1\)"):
        check_softmax("m d -> m d")


test_scenario = as_test(__file__)
