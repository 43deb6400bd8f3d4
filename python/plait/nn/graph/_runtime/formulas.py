"""Where a plan's run-time numbers come from, as plain data that can be saved with it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from plait import _C
from plait.nn.graph._runtime.guards import Change

if TYPE_CHECKING:
    from plait._tensor import Tensor
    from plait.nn.graph._components import Components

Formula: TypeAlias = Any
"""A number, or a name and its arguments: ("mul", ("setting", 0, 0, "lr"), -1)."""
Reader: TypeAlias = Callable[[], Any]

_UNARY: dict[str, Callable[[Any], Any]] = {"abs": abs, "bool": bool, "int": int, "float": float}
_BINARY = {
    name: getattr(operator, name)
    for name in "add sub mul pow mod floordiv truediv eq ne lt le gt ge getitem".split()  # noqa: SIM905
}


def pattern_of(formula: Formula) -> tuple[Formula, int]:
    """The formula with None for the first parameter whose state it reads, and that one's place.

    ("for", place, pattern) then means the same as the formula.
    """
    owner = None

    def blanked(part: Formula) -> Formula:
        nonlocal owner
        if not isinstance(part, tuple | list):
            return part
        if part[0] != "state":
            return [part[0], *map(blanked, part[1:])]
        owner = part[2] if owner is None else owner
        return [*part[:2], None, *part[3:]] if part[2] == owner else part

    return blanked(formula), owner or 0


def is_readable(pattern: Formula, owner: int, groups: list[int], parameters: list[int]) -> bool:
    """Whether a stored one fits optimizers with so many groups and parameters."""
    if type(pattern) is not list:
        return True
    name, *arguments = pattern
    if name == "state":
        number, index, _, _ = arguments
        return number >= 0 and (owner if index is None else index) in range(parameters[number])
    if name == "argument":
        return len(arguments) == 1 and type(arguments[0]) is int and arguments[0] >= 0
    if name == "setting":
        number, group, _ = arguments
        return number >= 0 and group in range(groups[number])
    names = [("first update", "loss scale"), _UNARY, _BINARY][len(arguments)]
    return name in names and all(is_readable(x, owner, groups, parameters) for x in arguments)


def reads_argument(formula: Formula) -> bool:
    is_call = isinstance(formula, tuple | list)
    return is_call and (formula[0] == "argument" or any(map(reads_argument, formula[1:])))


class Progress:
    """What a plan has done so far to the optimizer's state that it made."""

    def __init__(self) -> None:
        self.has_updated = False
        self.unfilled: list[tuple[Any, float]] = []

    def fill_new_state(self) -> None:
        while self.unfilled:
            _C.fill_(*self.unfilled.pop())


class Numbers:
    """The run-time numbers of one plan, and the conditions under which it was traced."""

    def __init__(self, parts: Components, progress: Progress) -> None:
        self.progress = progress
        self.formulas: list[Formula] = []
        self.conditions: list[tuple[Formula, Any]] = []
        self.arguments: list[float] = []
        """The floats among the arguments of the call in progress."""
        self._optimizers, self._scaler = parts.optimizers, parts.scaler
        self._attributes: list[Reader] = []
        self._attribute_names: list[str] = []
        self._parameters: list[list[Tensor]] = [each._parameters() for each in parts.optimizers]
        self._readers: list[Reader] = []
        self._checks: list[tuple[Reader, Any]] = []
        self._assumed: list[tuple[Formula, Reader, Any]] = []

    def reader(self, formula: Formula, owner: int = 0) -> Reader:
        """A function that gives its value at the time."""
        if not isinstance(formula, tuple | list):
            return lambda: formula
        name, *arguments = formula
        if name == "for":
            return self.reader(arguments[1], owner=arguments[0])
        if name in _BINARY:
            combine, first, second = _BINARY[name], *(self.reader(x, owner) for x in arguments)
            return lambda: combine(first(), second())
        if name in _UNARY:
            convert, inner = _UNARY[name], self.reader(arguments[0], owner)
            return lambda: convert(inner())
        if name == "first update":
            progress = self.progress
            return lambda: not progress.has_updated
        if name == "loss scale" and self._scaler is not None:
            scaler = self._scaler
            return lambda: scaler._scale
        if name == "argument":
            given, place = self.arguments, arguments[0]
            return lambda: given[place]
        if name == "attribute":
            return self._attributes[arguments[0]]
        # In a trace, the optimizer's attributes are stand-ins that lead back here.
        optimizer = vars(self._optimizers[arguments[0]])
        if name == "setting":
            _, group, key = arguments
            return lambda: optimizer["param_groups"][group].get(key)
        number, index, key, default = arguments
        parameter = self._parameters[number][owner if index is None else index]
        return lambda: optimizer["state"].get(parameter, {}).get(key, default)

    def add_attribute(self, name: str, read: Reader) -> Formula:
        """For a float that an object holds. A plan with one cannot be saved."""
        self._attributes.append(read)
        self._attribute_names.append(name)
        self.watch(lambda: isinstance(read(), float))
        return "attribute", len(self._attributes) - 1

    def values(self) -> list[Any]:
        if len(self._readers) < len(self.formulas):
            self._readers = [self.reader(formula) for formula in self.formulas]
        return [read() for read in self._readers]

    def assume(self, formula: Formula) -> Any:
        """Its value now. The plan holds only while that stays the same."""
        self.require(formula, value := self.reader(formula)())
        return value

    def require(self, formula: Formula, value: Any) -> None:
        self._assumed.append((formula, self.reader(formula), value))
        if value is None or isinstance(value, int | float | str):
            self.conditions.append((formula, value))

    def watch(self, read: Reader) -> Any:
        """The same for what makes sense only in this process, and will not come back."""
        self.expect(read, value := read())
        return value

    def expect(self, read: Reader, value: Any) -> None:
        """The same where its value is known."""
        self._checks.append((read, value))

    def changes(self) -> list[Change]:
        if not all(read() == value for read, value in self._checks):
            return [Change("the parameters, the settings or the state of an optimizer", False)]
        for formula, read, value in self._assumed:
            try:
                holds = read() == value
            except (ArithmeticError, IndexError):  # It was assumed behind a test that now fails.
                holds = False
            if not holds:
                return [Change(self._name_in(formula) or "a number", True)]
        return []

    def _name_in(self, formula: Formula) -> str | None:
        if not isinstance(formula, tuple | list):
            return None
        if formula[0] == "setting":
            return f"the optimizer's {formula[3]!r}"
        if formula[0] == "attribute":
            return self._attribute_names[formula[1]]
        return next(filter(None, map(self._name_in, formula[1:])), None)
