"""Runs a sample call eagerly and as a graph, forward and backward, and compares the two."""

import io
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


def _compute(expression, inputs, narrowed):
    products = {name: through_product(inputs[name]) for name in narrowed}
    return evaluate(flow, expression, inputs | products)


def _backward(results, place):
    """Returns the gradients that it started from."""
    grads = [place(np.array(output_weights(y.shape))).to(y.dtype) for y in tracked(results)]
    if grads:
        flow.autograd.backward(tracked(results), grads)
    return grads


def prepared(expression, placement=None, narrow=None, narrowed=()):
    """The graph of a sample call, and what it should return followed by its inputs after a call."""
    dtype = "float64" if narrow is None else "float32"
    place = placer(expression, placement)
    inputs = make_inputs(expression, dtype, place)
    flow.manual_seed(1)
    results = _compute(expression, inputs, narrowed)
    grads = _backward(results, place)
    expected = as_arrays(results + [x if x.grad is None else x - x.grad for x in inputs.values()])

    def build():
        results = _compute(expression, inputs, narrowed)
        if grads:
            flow.autograd.backward(tracked(results), grads)
        return results

    inputs = make_inputs(expression, dtype, placer(expression, placement))
    graph = flow.nn.Graph.trace(build)
    graph.inputs = list(inputs.values())
    if narrow is not None:
        graph.config.enable_amp(dtype=narrow)
    if grads:
        graph.add_optimizer(flow.optim.SGD(tracked(inputs.values()), lr=1))
    return graph, expected


def both_ways(expression, placement=None, narrow=None, narrowed=()):
    """Pairs of the graph's and the eager results, and then of the inputs after a step of SGD.

    With mixed precision in `narrow`, the inputs that are named in `narrowed` arrive in that dtype.
    Its plan must also load into a bare graph, and give the same bits there.
    """
    graph, expected = prepared(expression, placement, narrow, narrowed)
    graph.enable_save_runtime_state_dict()
    flow.manual_seed(1)
    results = [x.copy() for x in as_arrays([*graph(), *graph.inputs])]
    if narrow is None:
        _check_loaded(graph)
    return zip(results, expected, strict=True)


def _check_loaded(graph):
    loaded = flow.nn.Graph()
    loaded.load_runtime_state_dict(copied(graph.runtime_state_dict()), warmup_with_run=False)
    twice = []
    for each in (graph, loaded):
        flow.manual_seed(2)
        twice.append(as_arrays(each()))
    for ours, original in zip(*twice, strict=True):
        np.testing.assert_array_equal(ours, original, strict=True)


def copied(state_dict):
    """Through a file."""
    file = io.BytesIO()
    flow.save(state_dict, file)
    return flow.load(io.BytesIO(file.getvalue()))
