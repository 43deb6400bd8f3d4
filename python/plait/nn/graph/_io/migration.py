"""Moves the run-time scalars of an older plan out of its JSON and into the plan itself.

There a formula is a number, or a list of a name and its arguments: ["mul", ["setting", 0, 0, "lr"],
-1]. `formulas` is two columns: a place in `patterns`, and the parameter whose state the pattern
reads where it has None. The first are the plan's numbers, and `counts` refers to the others.
"""

from __future__ import annotations

import functools
import json
from typing import Any

from plait import _C
from plait.nn.graph._runtime.scalars import Input, is_number


def _input_in(formula: Any, owner: int) -> Input | None:
    match formula:
        case ["setting", number, group, key]:
            return Input("setting", number, group, key)
        case ["state", number, place, key, fallback]:
            return Input("state", number, owner if place is None else place, key, -1, fallback)
        case ["getitem", whole, item] if found := _input_in(whole, owner):
            return found._replace(item=item)
        case ["argument", place]:
            return Input("argument", place=place)
        case ["first update" | "loss scale" as source]:
            return Input(source)
    return None


def upgrade(stored: _C.Plan, host: dict[str, Any]) -> None:
    """Changes both. Damage is a LookupError or a TypeError, or is found by the later checks."""
    scalars = _C.Scalars()
    add_input = functools.cache(scalars.add_input)

    def add(formula: Any, owner: int = 0) -> int:
        if not isinstance(formula, list):
            return scalars.add_constant(formula)
        if found := _input_in(formula, owner):
            return add_input(*found)
        return scalars.add_operation(formula[0], [add(x, owner) for x in formula[1:]])

    # Unlike a list, a dict takes no negative index.
    patterns, (kinds, owners) = dict(enumerate(host.pop("patterns"))), host.pop("formulas")
    formulas = {n: add(patterns[kind], owners[n]) for n, kind in enumerate(kinds)}
    for number in range(stored.numbers):
        scalars.add_number(formulas[number])
    optimizers, counts = list(range(len(host["training"]["optimizers"]))), host.pop("counts")
    for number in optimizers:
        places, keys, nexts = counts[number]
        for row, place in enumerate(places):
            scalars.add_count(number, place, keys[row], formulas[nexts[row]])
    host["fixed"] = []
    for formula, value in host.pop("conditions"):
        if not is_number(value) and formula[0] in ("setting", "state"):
            host["fixed"].append((_input_in(formula, 0), value))
        else:
            scalars.add_condition(add(formula), value)
    # One update serves all the optimizers, and the last output is the norm that may cancel it.
    is_checked = bool(optimizers) and host["training"]["scaler"] == "GradScaler"
    updates = [(optimizers, 0 if is_checked else None)] if optimizers else []
    stored.set_scalars(scalars, updates, int(is_checked))
    stored.host = json.dumps(host, separators=(",", ":"))
