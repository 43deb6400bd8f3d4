"""Runs the expressions of op_cases.py in any framework with PyTorch's API."""

import ast
import functools
import math
import zlib

import numpy as np

DTYPES = [
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
]

# These inputs take the dtype under test. Their elements are distinct, so results have no ties.
SIGNED = {
    "x": (5, 4),
    "y": (5, 4),
    "v": (4,),
    "v2": (4,),
    "col": (5, 1),
    "s": (),
    "w": (4, 3),
    "w2": (3, 4),
    "b": (3,),
    "square": (4, 4),
    "cube": (3, 5, 4),
    "cube2": (3, 4, 2),
    "image": (3, 4, 5, 2),
    "none": (0, 4),
    "q": (2, 3, 5, 4),
    "k": (2, 3, 5, 4),
    "val": (2, 3, 5, 2),
}
POSITIVE = {"pos": (5, 4), "vpos": (4,)}
FRACTIONS = {"unit": (5, 4), "unit2": (5, 4)}
SPECIAL = {
    "ties": [[1, 3, 3, 0], [2, 2, 2, 2], [0, 1, 0, 1], [3, 0, 1, 3], [0, 0, 0, 0]],
    "odd": [[math.nan, 1, -2, 0], [math.inf, 2, 0.5, -math.inf], [1, math.nan, 3, math.nan]],
}
# These keep their own dtype.
FIXED = {
    "mask": np.arange(20).reshape(5, 4) % 3 == 0,
    "rowmask": np.array([True, False, True, True, False]),
    "seen": np.arange(25).reshape(5, 5) % 4 + np.arange(5)[:, None] > 3,
    "idx": np.array([3, 0, 2]),
    "again": np.array([1, 3, 1]),
    "grid": np.array([[0, 3], [2, 2], [1, 0]]),
    "picks": np.arange(15).reshape(5, 3) * 7 % 4,
    "labels": np.array([1, 0, 3, 3, 2]),
    "pixels": np.arange(30).reshape(3, 5, 2) * 7 % 4,
    "counts": np.array([2, 0, 1, 3]),
}
NAMES = {*SIGNED, *POSITIVE, *FRACTIONS, *SPECIAL, *FIXED}


@functools.cache
def input_values(name, dtype):
    """Values that every dtype holds exactly, or their stand-ins for an integer dtype."""
    if name in FIXED:
        return FIXED[name]
    is_floating = "float" in dtype
    if name in SPECIAL:
        values = np.array(SPECIAL[name], np.float64)
        return values if is_floating else abs(np.nan_to_num(values, posinf=5, neginf=4)) // 1
    shape = (SIGNED | POSITIVE | FRACTIONS)[name]
    count = math.prod(shape)
    order = np.random.default_rng(zlib.crc32(name.encode())).permutation(count).reshape(shape)
    if dtype == "bool":
        return order % 2 == 0 if name in SIGNED else order >= 0
    if name in FRACTIONS:
        return (order + 3) / 32 if is_floating else order % 2
    if name in POSITIVE:
        return (order + 4) / 8 if is_floating else order + 1
    if is_floating:
        return (2 * order - count + 1.5) / 2 ** math.floor(math.log2(max(count, 2) / 2))
    return order if dtype == "uint8" else order - count // 2


def make_input(fw, name, dtype):
    values = np.array(input_values(name, dtype))
    return fw.tensor(values) if name in FIXED else fw.tensor(values).to(getattr(fw, dtype))


@functools.cache
def compiled(expression):
    return compile(expression, expression, "eval")


@functools.cache
def input_names(expression):
    used = {node.id for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Name)}
    return sorted(used & NAMES)


def put(target, key, value):
    """Assignment as an expression, on a copy."""
    result = target.clone()
    result[key] = value
    return result


def through(target, change):
    """A copy of `target` after a function has written to it, or to a view of it."""
    result = target.clone()
    change(result)
    return result


def evaluate(fw, expression, inputs):
    """The results of an expression, as a list."""
    scope = {"fw": fw, "F": fw.nn.functional, "np": np, "inf": math.inf, "nan": math.nan}
    scope |= {"at": np.s_, "put": put, "through": through, **inputs}
    result = eval(compiled(expression), scope)
    return (
        list(result)
        if isinstance(result, tuple | list) and not hasattr(result, "numel")
        else [result]
    )


def output_weights(shape):
    """The gradient that flows into a result: uneven, of mixed sign and exact in every dtype."""
    return ((np.arange(math.prod(shape)) * 5 % 7 - 2.5) / 4).reshape(shape)
