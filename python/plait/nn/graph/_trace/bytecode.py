"""What a function's bytecode says about the values that it reads."""

from __future__ import annotations

import dis
import functools
import itertools
from types import CodeType, FrameType

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


@functools.lru_cache(maxsize=1024)
def outer_names(code: CodeType) -> frozenset[tuple[str, ...]]:
    """Each global or enclosing variable that it loads, with the attributes that it goes on to."""
    found: set[tuple[str, ...]] = set()
    chain: tuple[str, ...] = ()
    for step in dis.get_instructions(code):
        if chain and step.opname in _ATTRIBUTE_LOADS:
            chain += (step.argval,)
        elif step.opname != "EXTENDED_ARG":
            found.add(chain)
            is_enclosing = step.opname == "LOAD_DEREF" and step.argval in code.co_freevars
            chain = (step.argval,) if is_enclosing or step.opname == "LOAD_GLOBAL" else ()
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            found.update(each for each in outer_names(inner) if each[0] not in code.co_cellvars)
    return frozenset(found - {()})


@functools.lru_cache(maxsize=1024)
def _loads_for_appending(code: CodeType) -> frozenset[int]:
    return frozenset(
        step.offset
        for step, after in itertools.pairwise(dis.get_instructions(code))
        if after.opname in _ATTRIBUTE_LOADS and after.argval in ("append", "extend")
    )


def only_appends(frame: FrameType) -> bool:
    """Whether the frame is loading an attribute to append to it, as to a log."""
    return frame.f_lasti in _loads_for_appending(frame.f_code)
