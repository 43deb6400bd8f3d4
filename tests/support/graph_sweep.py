"""Runs a sample call eagerly and as a graph, forward and backward, and compares the two."""

import random

import numpy as np

import plait as flow
from support import op_cases
from support.op_inputs import FIXED, evaluate, input_names, input_values, output_weights
from support.spread import sbps_for, spread

CASES = [case for family in (*op_cases.FAMILIES.values(), op_cases.RANDOM) for case in family]


def placer(expression, placement):
    """Lays arrays out in a way that is arbitrary, and the same each time for one expression."""
    draw = random.Random(expression)

    def place(array):
        if placement is None:
            return flow.tensor(array)
        choices = sbps_for(array.ndim)
        return spread(array, placement, [draw.choice(choices) for _ in placement.ranks.shape])

    return place


def is_bitwise(expression):
    return any(word in expression for word in ("bitwise", "~", " & ", " | ", " ^ ", "<<", ">>"))


def make_inputs(expression, dtype, place):
    if is_bitwise(expression):
        dtype = "int64"
    inputs = {}
    for name in input_names(expression):
        values = np.array(input_values(name, dtype), None if name in FIXED else dtype)
        inputs[name] = place(values).requires_grad_(values.dtype.kind == "f")
    return inputs


def tracked(results):
    return [each for each in results if getattr(each, "requires_grad", False)]


def as_arrays(results):
    return [(x.double().numpy() if flow.is_tensor(x) else np.asarray(x)) for x in results]


def through_product(x):
    """The same values, which mixed precision makes narrow."""
    one = x.new_ones((1, 1))
    return (x.reshape(x.numel(), 1) @ one).reshape(x.shape)


def both_ways(expression, placement=None, narrow=None, narrowed=()):
    """Pairs of the graph's and the eager results, and then of the inputs after a step of SGD.

    With mixed precision in `narrow`, the inputs that are named in `narrowed` arrive in that dtype.
    """
    dtype = "float64" if narrow is None else "float32"

    def compute():
        products = {name: through_product(inputs[name]) for name in narrowed}
        return evaluate(flow, expression, inputs | products)

    place = placer(expression, placement)
    inputs = make_inputs(expression, dtype, place)
    flow.manual_seed(1)
    results = compute()
    grads = [place(np.array(output_weights(y.shape))).to(y.dtype) for y in tracked(results)]
    if grads:
        flow.autograd.backward(tracked(results), grads)
    expected = as_arrays(results + [x if x.grad is None else x - x.grad for x in inputs.values()])

    def build():
        results = compute()
        if grads:
            flow.autograd.backward(tracked(results), grads)
        return results

    inputs = make_inputs(expression, dtype, placer(expression, placement))
    graph = flow.nn.Graph.trace(build)
    if narrow is not None:
        graph.config.enable_amp(dtype=narrow)
    if grads:
        graph.add_optimizer(flow.optim.SGD(tracked(inputs.values()), lr=1))
    flow.manual_seed(1)
    return zip(as_arrays([*graph(), *inputs.values()]), expected, strict=True)
