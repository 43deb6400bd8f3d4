"""Runs the sample calls on global tensors in many layouts, and compares them with local ones.

Every rank runs this with the ranks of a mesh, as JSON, and the names of some families of cases.
"""

import json
import random
import sys
import warnings

import numpy as np

import plait as flow
from plait._io.loading import load_into
from plait.sbp import broadcast, partial_sum, split
from support import op_cases
from support.op_inputs import FIXED, evaluate, input_names, make_input, output_weights

CASES = {**op_cases.FAMILIES, "random": op_cases.RANDOM}


def choices(x):
    return [*map(split, range(x.ndim)), broadcast, *([] if x.dtype is flow.bool else [partial_sum])]


def lay_out(whole, placement, sbps):
    """`whole` as a global tensor whose partial sums are unequal and of mixed sign."""
    x = flow.empty(whole.shape, dtype=whole.dtype, placement=placement, sbp=sbps)
    load_into(x, whole)
    piece = x.to_local()
    for coordinates in np.argwhere(placement.ranks == flow.env.get_rank()):
        for sbp, index, size in zip(sbps, coordinates, placement.ranks.shape, strict=True):
            if sbp == partial_sum:
                piece += 3 if index else -3 * (size - 1)
    return x


def run(expression, place):
    """The results of an expression on inputs that `place` makes, and then their gradients."""
    names = input_names(expression)
    # Bitwise functions need integers; the cases themselves are checked in every dtype elsewhere.
    is_bitwise = any(
        word in expression for word in ("bitwise", "~", " & ", " | ", " ^ ", "<<", ">>")
    )
    inputs = {
        name: place(make_input(flow, name, "int64" if is_bitwise else "float64")) for name in names
    }
    leaves = [
        x.requires_grad_() for name, x in inputs.items() if name not in FIXED and not is_bitwise
    ]
    flow.manual_seed(1)
    results = evaluate(flow, expression, inputs)
    tracked = [each for each in results if getattr(each, "requires_grad", False)]
    if tracked:
        grads = [place(flow.tensor(output_weights(y.shape), dtype=y.dtype)) for y in tracked]
        flow.autograd.backward(tracked, grads)
        results += [x.grad for x in leaves]
    return [each.numpy() if flow.is_tensor(each) else each for each in results]


def placers(expression, placement):
    """Ways to lay the tensors of a call out. Between them, the first input takes every SBP."""
    draw = random.Random(expression)
    first = make_input(flow, input_names(expression)[0], "float64")
    for leading in choices(first):
        chosen = []

        def place(x, leading=leading, chosen=chosen):
            sbps = [draw.choice(choices(x)) for _ in placement.ranks.shape]
            if not chosen:
                sbps[draw.randrange(len(sbps))] = leading
            chosen.append(sbps)
            return lay_out(x, placement, sbps)

        yield place, chosen


def assert_same(ours, theirs):
    if (ours.shape, ours.dtype, ours.tobytes()) == (theirs.shape, theirs.dtype, theirs.tobytes()):
        return
    if theirs.dtype.kind == "f":
        tolerance = 1e-11 if theirs.dtype == np.float64 else 1e-6
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


def check_case(expression, placement):
    expected = run(expression, lambda x: x)
    for place, chosen in placers(expression, placement):
        try:
            for ours, theirs in zip(run(expression, place), expected, strict=True):
                assert_same(np.asarray(ours), np.asarray(theirs))
        except Exception as error:
            error.add_note(f"{expression} with inputs and gradients as {chosen}")
            raise


def error_of(expression, place):
    inputs = {name: place(make_input(flow, name, "float32")) for name in input_names(expression)}
    inputs = {name: x if name in FIXED else x.requires_grad_() for name, x in inputs.items()}
    try:
        evaluate(flow, expression, inputs)
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        return type(error)
    raise AssertionError(f"{expression} does not raise")


def check_refusal(expression, placement):
    expected = error_of(expression, lambda x: x)
    for place, chosen in placers(expression, placement):
        assert error_of(expression, place) is expected, f"{expression} as {chosen}"


def main(mesh, *families):
    warnings.simplefilter("error")
    placement = flow.placement("cpu", json.loads(mesh))
    for family in families:
        is_refused = family == "refusals"
        for expression in op_cases.BAD_ARGUMENTS if is_refused else CASES[family]:
            if input_names(expression):
                (check_refusal if is_refused else check_case)(expression, placement)
    # The job is still in step, after errors too.
    assert (
        flow.ones(5, placement=placement, sbp=[split(0)] * placement.ranks.ndim).sum().item() == 5
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
