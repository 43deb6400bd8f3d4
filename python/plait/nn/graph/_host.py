"""What only Python reads of a saved plan, which holds it as JSON.

A variable goes by its place among the plan's, and a formula is written once.
"""

from __future__ import annotations

import json
from typing import Any

from plait import _C
from plait.nn.graph import _arguments
from plait.nn.graph._plan import Plan
from plait.nn.graph._update import Entries


def text_of(plan: Plan, rest: dict[str, Any]) -> str:
    if " at 0x" in json.dumps(plan.outline):
        raise TypeError(
            "runtime_state_dict: the graph was called with an object that another process could "
            "not recognise; pass tensors, numbers, strings and None, in tuples, lists and dicts"
        )
    variables = {name: place for place, name in enumerate(plan.executor.plan.variables)}
    formulas = list(plan.numbers.formulas)
    places = {json.dumps(formula): place for place, formula in enumerate(formulas)}

    def place_of(formula: Any) -> int:
        place = places.setdefault(json.dumps(formula), len(formulas))
        if place == len(formulas):
            formulas.append(formula)
        return place

    host = {
        "arguments": plan.outline,
        "results": _arguments.stored(plan.returned),
        "weights": [variables[name] for name in plan.weights if name in variables],
        "conditions": plan.numbers.conditions,
        "tensors": [each.tensors.mapped(variables.__getitem__) for each in plan.updates],
        "counts": [each.counts.mapped(place_of) for each in plan.updates],
        "numbers": len(plan.numbers.formulas),
        "formulas": formulas,
    }
    return json.dumps(host | rest, separators=(",", ":"))


class Host:
    """That of a stored plan. Damage raises whatever its lookups do."""

    def __init__(self, stored: _C.Plan) -> None:
        host = json.loads(stored.host)
        self.variables = stored.variables
        name_at, formula_at = list(self.variables).__getitem__, host["formulas"].__getitem__
        self.arguments = host["arguments"]
        self.returned = _arguments.restored(host["results"])
        self.weights = list(map(name_at, host["weights"]))
        self.conditions: list[Any] = host["conditions"]
        self.numbers: list[Any] = host["formulas"][: host["numbers"]]
        self.tensors = [Entries(*each).mapped(name_at) for each in host["tensors"]]
        """The state of each optimizer, as are the `counts`."""
        self.counts = [Entries(*each).mapped(formula_at) for each in host["counts"]]
        self.training: dict[str, Any] = host["training"]
        self.zero: dict[str, int] = host["zero"]
        """The mesh axis over which ZeRO splits each weight."""
        self.frozen: list[str] = host["frozen"]
