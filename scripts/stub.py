"""Writes the package's type stubs again, from the binding that is built."""

import re
from contextlib import ExitStack
from pathlib import Path

from nanobind.stubgen import StubGen  # type: ignore[import-untyped]

from plait import _C

PACKAGE = Path(__file__).parent.parent / "python" / "plait"
HEADER = """\
# `make format` generates this from python/binding/, with scripts/stub.py.
# mypy: disable-error-code="no-untyped-def, override, type-arg"
# ruff: noqa
# fmt: off

import builtins
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, SupportsInt

import numpy
from numpy.typing import NDArray

# Guarded, so that mypy takes these last. It needs the types of the functions before Tensor's.
if TYPE_CHECKING:
    import plait._C
    import plait._device
    from plait._size import Size
    from plait._tensor import Tensor

"""
CORRECTIONS = {
    r"^import plait.*\n": "",
    # Members of the same class hide these types.
    r"(\) -> (?:tuple\[)?)(dtype|placement|sbp)\b": r"\1plait._C.\2",
    r"(\(self, placement: )placement(.*)sbp \| Sequence\[sbp\]": (
        r"\1plait._C.placement\2plait._C.sbp | Sequence[plait._C.sbp]"
    ),
    r"(is_floating_point\(self\) -> )bool": r"\1builtins.bool",
    r"(__\(self, arg: Tensor \| )bool \| int \| float": r"\1float | numpy.number[Any]",
    # NumPy hands an array back to the tensor's `__array_ufunc__`.
    r"(def __(?:add|sub|mul|truediv|matmul)__\(self, arg: )": r"\1NDArray[Any] | ",
}
PUBLISHED = """\
# `make format` generates this from ops/elementwise.cpp, with scripts/stub.py.
# ruff: noqa
# fmt: off

from collections.abc import Callable
from typing import Any, ClassVar, Concatenate

from plait._C import TensorBase
from plait._ops.arguments import Operand
from plait._tensor import Tensor

__all__ = {names}

{functions}

_InPlace = Callable[Concatenate[Any, ...], Tensor]

class Methods(TensorBase):
    {methods}
    {in_place}
"""


def published_stub() -> str:
    ops = _C.published_ops()
    operands = {1: "input: Tensor", 2: "input: Operand, other: Operand"}
    return PUBLISHED.format(
        names=[name for name, *_ in ops],
        functions="\n".join(
            f'def {name}({operands[inputs]}, *, out: Tensor | None = None) -> Tensor: """{doc}"""'
            for name, inputs, doc, _ in ops
        ),
        methods="; ".join(f"{name} = {name}" for name, *_ in ops),
        in_place="; ".join(f"{name}_: ClassVar[_InPlace]" for name, *_, has_one in ops if has_one),
    )


def binding_stub() -> str:
    generator = StubGen(_C, include_private=True)
    with ExitStack() as undo:
        # The errors say that they are of `plait`, so stubgen would import them from there.
        for value in vars(_C).values():
            if isinstance(value, type) and issubclass(value, Exception):
                undo.callback(setattr, value, "__module__", value.__module__)
                value.__module__ = _C.__name__
        generator.put(_C)
    stub = generator.get()
    for pattern, replacement in CORRECTIONS.items():
        stub = re.sub(pattern, replacement, stub, flags=re.MULTILINE)
    return f"{HEADER}{stub}"


STUBS = {PACKAGE / "_C.pyi": binding_stub, PACKAGE / "_ops" / "published.pyi": published_stub}

if __name__ == "__main__":
    for path, generate in STUBS.items():
        path.write_text(generate())
