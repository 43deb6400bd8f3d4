"""Writes python/plait/_C.pyi again, from the binding that is built."""

import re
from pathlib import Path

from nanobind.stubgen import StubGen

from plait import _C

STUB = Path(__file__).parent.parent / "python" / "plait" / "_C.pyi"
HEADER = """\
# `make format` generates this from python/binding/, with scripts/stub.py.
# ruff: noqa
# fmt: off

import builtins
from collections.abc import Sequence
from typing import Any, Self, SupportsIndex, SupportsInt

import numpy
from numpy.typing import NDArray

import plait._C
from plait._size import Size
from plait._tensor import Tensor

"""


def generated() -> str:
    generator = StubGen(_C, include_private=True)
    generator.put(_C)

    # In a tensor's class, the properties with these names hide the types.
    def qualified(result: re.Match[str]) -> str:
        return re.sub(r"\b(dtype|placement|sbp)\b", r"plait._C.\1", result[0])

    return HEADER + re.sub(r"\) -> .*:", qualified, generator.get())


if __name__ == "__main__":
    STUB.write_text(generated())
