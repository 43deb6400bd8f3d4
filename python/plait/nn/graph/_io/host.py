"""What only Python reads of a saved plan, which holds it as JSON.

`weights` and `tensors` give a variable by its place among the plan's, and `counts` gives a formula
by its place in `formulas`, of which the first are the plan's run-time numbers. Most formulas differ
only in their parameter, so `formulas` is two columns: a place in `patterns`, and the parameter's.
"""

from __future__ import annotations

import functools
import itertools
import json
from typing import Any

from plait import _C
from plait.nn.graph._runtime import arguments
from plait.nn.graph._runtime.formulas import Formula, is_readable, pattern_of
from plait.nn.graph._runtime.plan import Plan, Section
from plait.nn.graph._runtime.update import Entries


def _place_in(table: list[Any], places: dict[str, int], value: Any) -> int:
    place = places.setdefault(json.dumps(value), len(table))
    if place == len(table):
        table.append(value)
    return place


def _as_patterns(formulas: list[Formula]) -> dict[str, Any]:
    patterns: list[Formula] = []
    places: dict[str, int] = {}
    pairs = list(map(pattern_of, formulas))
    kinds = [_place_in(patterns, places, pattern) for pattern, _ in pairs]
    return {"patterns": patterns, "formulas": [kinds, [owner for _, owner in pairs]]}


def text_of(plan: Plan, rest: dict[str, Any]) -> str:
    if " at 0x" in json.dumps(plan.outline):
        raise TypeError(
            "runtime_state_dict: the graph was called with an object that another process could "
            "not recognise; pass tensors, numbers, strings and None, in tuples, lists and dicts"
        )
    variables = {name: place for place, name in enumerate(plan.executor.plan.variable_names)}
    formulas = list(plan.numbers.formulas)
    places = {json.dumps(formula): place for place, formula in enumerate(formulas)}
    place_of = functools.partial(_place_in, formulas, places)
    host = {
        "arguments": plan.outline,
        "varying": plan.varying,
        "sections": plan.sections,
        "results": arguments.stored(plan.returned),
        "weights": [variables[name] for name in plan.weights if name in variables],
        "conditions": plan.numbers.conditions,
        "tensors": [each.tensors.mapped(variables.__getitem__) for each in plan.updates],
        "counts": [each.counts.mapped(place_of) for each in plan.updates],
    }
    return json.dumps(host | _as_patterns(formulas) | rest, separators=(",", ":"))


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"it is damaged: its {what} do not fit the rest")


def _are_below(places: Any, end: int) -> bool:
    return type(places) is list and all(type(x) is int and 0 <= x < end for x in places)


def _formulas(host: dict[str, Any], groups: list[int], parameters: list[int]) -> list[Formula]:
    patterns, (kinds, owners) = host["patterns"], host["formulas"]
    last = max([1, *parameters]) - 1
    _require(
        len(kinds) == len(owners)
        and _are_below(kinds, len(patterns))
        and _are_below(owners, last + 1),
        "formulas",
    )
    for kind, pattern in enumerate(patterns):
        # A pattern that fits one parameter fits the earlier ones, and most fit the very last.
        if not is_readable(pattern, last, groups, parameters):
            own = itertools.compress(owners, map(kind.__eq__, kinds))
            _require(is_readable(pattern, max(own, default=0), groups, parameters), "formulas")
    return list(zip(itertools.repeat("for"), owners, map(patterns.__getitem__, kinds)))


def _entries(tables: list[Any], values: list[Any], parameters: list[int]) -> list[Entries]:
    """One for each optimizer, with the `values` for which its places stand."""
    _require(len(tables) == len(parameters), "optimizers")
    for (owners, names, places), count in zip(tables, parameters, strict=True):
        _require(
            len(owners) == len(names) == len(places)
            and _are_below(owners, count)
            and _are_below(places, len(values)),
            "optimizer's entries",
        )
    return [Entries(*each).mapped(values.__getitem__) for each in tables]


class Host:
    """That of a stored plan. Damage is a ValueError, or whatever its lookups raise."""

    def __init__(self, stored: _C.Plan) -> None:
        host = json.loads(stored.host)
        self.variables = names = stored.variable_names
        self.arguments = host["arguments"]
        self.returned = arguments.restored(host["results"])
        _require(_are_below(host["weights"], len(names)), "weights")
        self.weights = list(map(names.__getitem__, host["weights"]))
        self.training: dict[str, Any] = host["training"]
        groups = list(map(len, self.training["parameters"]))
        parameters = [sum(map(len, each)) for each in self.training["parameters"]]
        _require(len(groups) == len(self.training["optimizers"]), "optimizers")
        trained = itertools.chain(*itertools.chain(*self.training["parameters"]))
        _require(set(self.weights).issuperset(trained), "parameters")
        _require(self.training["scaler"] in (None, "GradScaler", "StaticGradScaler"), "settings")
        self.conditions = [(formula, value) for formula, value in host["conditions"]]
        for formula, _ in self.conditions:
            _require(is_readable(formula, 0, groups, parameters), "conditions")
        formulas = _formulas(host, groups, parameters)
        _require(stored.numbers <= len(formulas), "run-time numbers")
        self.numbers: list[Any] = formulas[: stored.numbers]
        self.tensors = _entries(host["tensors"], names, parameters)
        """The state of each optimizer, as are the `counts`."""
        self.counts = _entries(host["counts"], formulas, parameters)
        self.zero: dict[str, int] = host["zero"]
        """The mesh axis over which ZeRO splits each weight."""
        self.frozen: set[str] = set(host["frozen"])
        self.varying: list[int] = list(map(int, host.get("varying", [])))
        self.settings: dict[str, dict[str, Any]] | None = host.get("settings")
        """What `build` read of each module, by its path."""
        self.schedulers: list[int] | None = host.get("schedulers")
        """Those that take a step after a call, or None for all."""
        # A plan without this key has one update, for all its optimizers.
        norm = -1 if self.training["scaler"] == "GradScaler" else None
        one = [(list(range(len(groups))), norm)] if groups else []
        self.sections = [Section(*each) for each in host.get("sections", one)]
        for numbers, norm in self.sections:
            _require(_are_below(numbers, len(groups)), "updates")
            _require(norm is None or -len(stored.outputs) <= norm < 0, "updates")
