"""What a function's bytecode says about the values that it uses."""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import Any, Literal, NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_FILLERS = ("EXTENDED_ARG", "PRECALL", "NOP")


class Use(NamedTuple):
    """A variable or an attribute, and where the code goes from it, as in `config.sizes["h"]`."""

    name: str
    steps: tuple[tuple[bool, Any], ...] = ()
    """Each attribute after True, and each constant key after False."""
    action: Literal["read", "store", "count", "append"] = "read"
    """What it does at the end. To count is to add to it, as `+=` does."""


class Uses(NamedTuple):
    variables: list[Use]
    """Global and enclosing ones."""
    attributes: dict[int, Use]
    """Of any object, by the offset of their instruction."""
    strings: list[Use]
    """Its constant strings, which it may give to `getattr`."""


def _use_at(code: list[dis.Instruction], start: int) -> Use:
    first = code[start]
    if first.opname in _STORES:
        return Use(first.argval, (), "store")
    if first.opname in _ATTRIBUTE_LOADS and code[start - 1].opname == "COPY":
        return Use(first.argval, (), "count")
    steps: list[tuple[bool, Any]] = []
    while True:
        after = code[start + 1 : start + 6]
        values = [each.argval for each in after]
        match [each.opname for each in after]:
            case ["LOAD_ATTR" | "LOAD_METHOD", *_] if values[0] in ("append", "extend", "add"):
                return Use(first.argval, tuple(steps), "append")
            case ["LOAD_ATTR" | "LOAD_METHOD", "LOAD_CONST", "CALL", *_] if values[0] == "get":
                return Use(first.argval, (*steps, (False, values[1])))
            case ["LOAD_ATTR" | "LOAD_METHOD", "LOAD_CONST", "LOAD_CONST", "CALL", *_] if (
                values[0] == "get"
            ):
                return Use(first.argval, (*steps, (False, values[1])))
            case ["LOAD_ATTR" | "LOAD_METHOD", *_]:
                steps.append((True, values[0]))
                start += 1
            case ["LOAD_CONST", "BINARY_SUBSCR", *_]:
                steps.append((False, values[0]))
                start += 2
            case ["LOAD_CONST", "STORE_SUBSCR", *_]:
                return Use(first.argval, (*steps, (False, values[0])), "store")
            case ["LOAD_CONST", "COPY", "COPY", "BINARY_SUBSCR", *_]:
                return Use(first.argval, (*steps, (False, values[0])), "count")
            case ["LOAD_CONST", "BINARY_OP", "STORE_GLOBAL" | "STORE_DEREF", *_] if (
                values[2] == first.argval and not steps
            ):
                return Use(first.argval, (), "count")
            case ["LOAD_CONST", "BINARY_OP", "LOAD_FAST", "STORE_ATTR", *_] if (
                values[2:4] == [code[start - 1].argval, first.argval] and not steps
            ):
                return Use(first.argval, (), "count")
            case _:
                return Use(first.argval, tuple(steps))


@functools.lru_cache(maxsize=1024)
def uses_in(code: CodeType) -> Uses:
    """A pattern that it does not know counts as a read of the whole value."""
    found = Uses([], {}, [Use(each) for each in code.co_consts if isinstance(each, str)])
    steps = [each for each in dis.get_instructions(code) if each.opname not in _FILLERS]
    for index, step in enumerate(steps):
        if step.opname in (*_ATTRIBUTE_LOADS, "STORE_ATTR"):
            found.attributes[step.offset] = _use_at(steps, index)
        elif step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL") or (
            step.opname in ("LOAD_DEREF", "STORE_DEREF") and step.argval in code.co_freevars
        ):
            found.variables.append(_use_at(steps, index))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            outer = uses_in(inner).variables
            found.variables.extend(each for each in outer if each.name not in code.co_cellvars)
    return found
