"""Ops that users define, and through them the interpreter's decorators."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import plait as flow
from plait.sbp import broadcast, partial_sum, split
from support.on_ranks import as_test, scenario
from support.spread import sbps_for, spread

rank = flow.env.get_rank()
ALL, PAIR = flow.placement("cpu", [0, 1, 2]), flow.placement("cpu", [2, 0])
A, B = np.arange(10.0).reshape(5, 2), np.arange(8.0).reshape(2, 4)


@flow.custom_op("m k, k n -> m n")
def product(a, b, scale=1):
    assert a.is_local
    return a @ b * scale


@scenario(3)
def values_and_gradients_on_every_layout():
    for placement in (ALL, PAIR):
        for first in sbps_for(2):
            for second in sbps_for(2):
                a = spread(A, placement, first, requires_grad=True)
                b = spread(B, placement, second, requires_grad=True)
                y = product(a, b=b, scale=2)
                y.sum().backward()
                assert_array_equal(y.numpy(), A @ B * 2)
                assert_array_equal(a.grad.numpy(), np.ones((5, 4)) @ B.T * 2)
                assert_array_equal(b.grad.numpy(), A.T @ np.ones((5, 4)) * 2)
    assert product(spread(A, ALL, split(1)), spread(B, ALL, broadcast)).sbp == (partial_sum,)
    assert_array_equal(product(flow.tensor(A), flow.tensor(B)).numpy(), A @ B)


@scenario(3)
def sizes_and_dtypes_that_only_the_function_knows():
    @flow.custom_op("m d! -> m e, m")
    def repeat_and_find(x):
        return x.repeat(1, 3), x.argmax(1)

    repeated, found = repeat_and_find(spread(A, PAIR, split(0)))
    assert_array_equal(repeated.numpy(), np.tile(A, 3))
    assert_array_equal(found.numpy(), np.ones(5, np.int64), strict=True)


@scenario(3)
def only_the_outermost_call_gives_an_id():
    x = spread(A, ALL, split(0))

    @flow.custom_op("m k -> m k")
    def doubled(piece):
        for _ in range(rank):
            x + 1
        return piece * 2

    result = doubled(x)
    result.check_meta_consistency()
    ids = [None] * 3
    flow.comm.all_gather(ids, flow.tensor(result.global_id()))
    assert {one.item() for one in ids} == {doubled(x).global_id()} != {x.global_id()}


@scenario(3)
def boxing_inside_raises_and_the_next_op_works():
    x = spread(A, ALL, split(0))
    before = (x + x).global_id()
    for inside, name in [
        (lambda: x.softmax(0), "softmax"),
        (lambda: x.to_global(sbp=broadcast), "to_global"),
    ]:

        @flow.custom_op("m k -> m k")
        def outer(piece, inside=inside):
            return inside()

        with pytest.raises(flow.RecursiveBoxingError, match=f"{name} was called inside outer"):
            outer(x)
    with pytest.raises(ZeroDivisionError):
        flow.custom_op("m k -> m k")(lambda piece: 1 / 0)(x)
    assert (x + x).global_id() == before
    assert_array_equal(x.to_global(sbp=broadcast).numpy(), A)


def test_bad_rules_and_results_are_named():
    with pytest.raises(ValueError, match='has no "->"'):
        flow.custom_op("m k")(abs)
    with pytest.raises(RuntimeError, match="k is 2 in one tensor and 5 in another"):
        product(flow.tensor(A), flow.tensor(A))
    with pytest.raises(RuntimeError, match=r"returned shape \(2, 5\)"):
        flow.custom_op("m k -> m k")(flow.t)(flow.tensor(A))
    with pytest.raises(TypeError, match="must return a tensor"):
        flow.custom_op("m k ->")(len)(flow.tensor(A))


test_scenario = as_test(__file__)
