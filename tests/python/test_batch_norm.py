"""Batch norm's fused steps, against its formula in simpler ops or in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import plait as flow
from plait.nn import functional as F
from plait.sbp import broadcast, partial_sum, split
from support.on_ranks import as_test, scenario
from support.spread import short_fractions, spread

RNG = np.random.default_rng(0)
X, DY = short_fractions(RNG, (2, 3, 5)), short_fractions(RNG, (2, 3, 5))
WEIGHT, BIAS, MEAN = (short_fractions(RNG, (3,)) for _ in range(3))
VARIANCE = short_fractions(RNG, (3,), 0.5, 2)


def by_formula(x, mean, variance, weight, bias, training):
    if training:
        mean, variance = x.mean((0, 2)), x.var((0, 2), unbiased=False)
    unit = (x - mean[:, None]) / (variance[:, None] + 1e-5).sqrt()
    return unit * weight[:, None] + bias[:, None]


def results_of(function, training, place=flow.tensor, place_x=flow.tensor):
    """The output, its gradients, and the gradients of a function of those."""
    x, weight, bias = (v.requires_grad_() for v in (place_x(X), place(WEIGHT), place(BIAS)))
    y = function(x, place(MEAN), place(VARIANCE), weight, bias, training)
    loss = (y.tanh() * place(DY)).sum()
    first = flow.autograd.grad(loss, [x, weight, bias], retain_graph=True)
    tracked = flow.autograd.grad(loss, [x, weight, bias], create_graph=True)
    second = flow.autograd.grad(sum(g.square().sum() for g in tracked), [x, weight, bias])
    return [t.numpy() for t in (y, *first, *second)]


def check_results(**places):
    for training in (True, False):
        ours, expected = (
            results_of(F.batch_norm, training, **places),
            results_of(by_formula, training),
        )
        for a, b in zip(ours, expected, strict=True):
            assert_allclose(a, b, 1e-10, 1e-12)


def test_first_and_second_derivatives():
    check_results()


def test_given_moments_get_gradients():
    def grads(function):
        moments = [flow.tensor(v, requires_grad=True) for v in (MEAN, VARIANCE)]
        y = function(flow.tensor(X), *moments, flow.tensor(WEIGHT), flow.tensor(BIAS), False)
        return [g.numpy() for g in flow.autograd.grad(y, moments, flow.tensor(DY))]

    assert_allclose(grads(F.batch_norm), grads(by_formula), 1e-12)


def test_training_may_come_between_an_evaluation_and_its_gradient():
    layer, x = flow.nn.BatchNorm1d(3, eps=3.0).double(), flow.tensor(X, requires_grad=True)
    y = layer.eval()(x)
    layer.train()(x)
    y.sum().backward()
    assert_allclose(x.grad.numpy(), 0.5)


@scenario(3)
def every_layout_gives_the_one_process_answer():
    ranks = flow.placement.all("cpu")
    for sbp in (split(0), split(1), split(2), partial_sum):
        check_results(
            place=lambda v: spread(v, ranks, [broadcast]),
            place_x=lambda v, sbp=sbp: spread(v, ranks, [sbp]),
        )


@scenario(3)
def a_split_batch_keeps_its_variance_beside_a_large_mean():
    ranks = flow.placement.all("cpu")
    for dtype, offset, tolerance in (("float32", 1e4, 1e-6), ("float64", 1e9, 1e-12)):
        layer = flow.nn.BatchNorm1d(3, momentum=1.0, dtype=getattr(flow, dtype))
        flow.shard(layer, ranks)
        values = (X + offset).astype(dtype)
        layer(spread(values, ranks, [split(0)]))
        expected = (values.astype("float64") - offset).var((0, 2), ddof=1)
        assert layer.running_var.numpy() == pytest.approx(expected, rel=tolerance)


@scenario(3)
def a_split_batch_costs_one_all_reduce_each_way():
    ranks = flow.placement.all("cpu")
    layer = flow.nn.BatchNorm1d(3)
    flow.shard(layer, ranks)
    x, dy = (spread(v.astype("float32"), ranks, [split(0)]) for v in (X, DY))
    with flow.comm.trace() as moves:
        layer(x.requires_grad_()).backward(dy)
    assert [move.kind for move in moves.events] == ["all_reduce"] * 2


test_scenario = as_test(__file__)
