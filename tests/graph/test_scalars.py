"""The arithmetic on run-time scalars, which C++ does, gives what Python would."""

import itertools
import math
import operator

import pytest

import plait as flow
from plait import _C, nn
from plait.nn.graph._io import saving
from support.graph_sweep import copied

INTEGERS = [False, True, 0, 1, -1, 2, 7, -7, 40, 2**31]
FLOATS = [0.0, -0.0, 0.1, 0.999, -2.5, 3.0, 1e15, math.inf, math.nan]
BINARY = [
    "add",
    "sub",
    "mul",
    "pow",
    "mod",
    "floordiv",
    "truediv",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
]


def in_python(function, *operands):
    try:
        value = function(*operands)
        if isinstance(value, complex):
            return None
        return float(value) if abs(value) >= 2**63 else value
    except (ArithmeticError, ValueError):
        return None


@pytest.mark.parametrize("name", BINARY)
def test_operators(name):
    for a, b in itertools.product(INTEGERS + FLOATS, repeat=2):
        # Python takes long over such a power, and an infinite dividend has no value in a plan.
        if (name == "pow" and b == 2**31) or (name in ("mod", "floordiv") and a == math.inf):
            continue
        expected = in_python(getattr(operator, name), a, b)
        assert repr(_C.apply_to_numbers(name, [a, b])) == repr(expected), (a, b)


@pytest.mark.parametrize("function", [abs, bool, int, float])
def test_conversions(function):
    for a in INTEGERS + FLOATS:
        assert repr(_C.apply_to_numbers(function.__name__, [a])) == repr(in_python(function, a))


class Scaled(nn.Graph):
    def __init__(self):
        super().__init__(enable_get_runtime_state_dict=True)

    def build(self, x, divisor):
        factor = 1 / divisor
        for _ in range(2000):
            factor = factor + 1
        return x * factor


def test_a_long_expression_is_compiled_once_and_a_division_by_zero_raises():
    graph, x = Scaled(), flow.ones(1)
    assert [graph(x, d).item() for d in (1.0, 2.0, 4.0, 8.0)] == [2001, 2000.5, 2000.25, 2000.125]
    assert len(saving.plans_in(graph.runtime_state_dict())) == 2
    with pytest.raises(ZeroDivisionError):
        graph(x, 0.0)
    assert graph(x, 0.5).item() == 2002


def test_a_loaded_plan_with_a_float_argument_is_saved_again_before_any_call():
    graph, x = Scaled(), flow.ones(1)
    for divisor in 1.0, 2.0:
        graph(x, divisor)
    for _ in range(2):
        state, graph = (
            copied(graph.runtime_state_dict()),
            nn.Graph(enable_get_runtime_state_dict=True),
        )
        graph.load_runtime_state_dict(state)
    assert graph(x, 4.0).item() == 2000.25
