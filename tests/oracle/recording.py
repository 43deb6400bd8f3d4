"""Which results of PyTorch's are recorded, and in what form."""

import json
import lzma
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oracle import programs
from support import observations, op_cases
from support.observations import dtype_name

FILE = Path(__file__).with_name("pytorch.json.xz")
# The significant digits that are kept: a few more than the comparison needs.
DIGITS = {"float16": 4, "bfloat16": 3, "float32": 7, "float64": 12}


class Group(NamedTuple):
    """`observe(fw, case, dtype)` gives a list of results. The cases' bare names are in `scope`."""

    cases: list
    observe: Callable
    dtypes: tuple = ("float64",)
    scope: str = ""
    is_random: bool = False


def _calls(fw, case, dtype, with_grad=True):
    return observations.run(fw, case, dtype, with_grad=with_grad)


def _in_one_dtype(observe):
    return lambda fw, case, _: observe(fw, case)


def _first_and_last_call(fw, case):
    seen = observations.exercise(fw, case)
    return seen[: len(seen) // 3] + seen[-len(seen) // 3 :]


# One dtype of each kind. `make test-peers` compares all ten.
_KINDS = "float32", "bfloat16", "int64", "uint8", "bool"
GROUPS = {
    **{name: Group(cases, _calls, _KINDS) for name, cases in op_cases.FAMILIES.items()},
    "constructions": Group(op_cases.CONSTRUCTIONS, _calls),
    "refusals": Group(
        op_cases.BAD_ARGUMENTS + op_cases.BAD_VALUES + op_cases.BAD_CONSTRUCTIONS,
        _calls,
        ("float32",),
    ),
    "modules": Group(op_cases.MODULES, _in_one_dtype(_first_and_last_call), scope="nn"),
    "first weights": Group(
        op_cases.FRESH_MODULES, _in_one_dtype(observations.first_weights), is_random=True
    ),
    "draws": Group(
        op_cases.DRAWS,
        lambda fw, case, _: [observations.draw(fw, case)],
        scope="nn.init",
        is_random=True,
    ),
    "optimizers": Group(op_cases.OPTIMIZERS, observations.optimized, scope="optim"),
    "schedules": Group(
        op_cases.SCHEDULES,
        lambda fw, case, _: [fw.tensor(np.array(observations.rates(fw, case), float))],
        scope="optim.lr_scheduler",
    ),
    "clipping": Group(op_cases.CLIPPINGS, _in_one_dtype(observations.clipped), scope="nn.utils"),
    "programs": Group(programs.PROGRAMS, _in_one_dtype(programs.run)),
}


def observe(fw, group, case, dtype, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return group.observe(fw, case, dtype, **options)


def elements_of(tensor):
    tensor = tensor.detach()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy().ravel()


def plain(fw, value):
    """As JSON has it. A tensor is its dtype, its shape and its elements."""
    if isinstance(value, fw.Tensor):
        return {"dtype": dtype_name(value), "shape": [*value.shape], "data": elements_of(value)}
    if isinstance(value, np.ndarray):
        return plain(fw, fw.tensor(value))
    if isinstance(value, Mapping):
        return [[key, plain(fw, each)] for key, each in value.items()]
    if isinstance(value, list | tuple):
        return [plain(fw, each) for each in value]
    return str(value).rpartition(".")[2] if isinstance(value, fw.dtype) else value


def fractions_up_to(points, tensor):
    return np.searchsorted(np.sort(elements_of(tensor)), points, "right") / tensor.numel()


def load():
    return json.loads(lzma.decompress(FILE.read_bytes()))
