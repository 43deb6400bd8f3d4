"""Numbers that a graph works out again for each call, such as a learning rate."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

_Formula = Callable[[], Any]


class Numbers:
    """The run-time numbers of one plan, and the conditions under which it was traced."""

    def __init__(self) -> None:
        self.formulas: list[_Formula] = []
        self._conditions: list[tuple[_Formula, Any]] = []

    def values(self) -> list[Any]:
        return [formula() for formula in self.formulas]

    def assume(self, formula: _Formula) -> Any:
        """Its value now. The plan holds only while that stays the same."""
        value = formula()
        self._conditions.append((formula, value))
        return value

    def still_hold(self) -> bool:
        return all(formula() == value for formula, value in self._conditions)


def _formula_of(number: Any) -> _Formula:
    return number.formula if type(number) is Varying else lambda: number


def _combined(function: Callable[[Any, Any], Any], a: Any, b: Any) -> _Formula:
    first, second = _formula_of(a), _formula_of(b)
    return lambda: function(first(), second())


def _arithmetic(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    def method(self: Varying, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        return Varying(self.numbers, _combined(function, *operands))

    return method


def _comparison(function: Callable[[Any, Any], bool]) -> Any:
    def method(self: Varying, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        return self.numbers.assume(_combined(function, self, other))

    return method


def _conversion(kind: Callable[[Any], Any]) -> Any:
    def method(self: Varying) -> Any:
        formula = self.formula
        return self.numbers.assume(lambda: kind(formula()))

    return method


class Varying:
    """Stands for a number in traced code. An op takes it as a run-time operand.

    Arithmetic gives another. A branch on it, or its use as a plain number, becomes a condition of
    the plan, so the graph is traced again when that would come out differently.
    """

    def __init__(self, numbers: Numbers, formula: _Formula) -> None:
        self.numbers, self.formula = numbers, formula
        self._index: int | None = None

    # It passes for a float without being one: `math` would read a subclass's value unseen.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    def _value_and_index(self) -> tuple[Any, int]:
        """The binding calls this when the number is given to an op."""
        if self._index is None:
            self._index = len(self.numbers.formulas)
            self.numbers.formulas.append(self.formula)
        return self.formula(), self._index

    def __neg__(self) -> Varying:
        return Varying(self.numbers, _combined(operator.mul, self, -1))

    def __abs__(self) -> Varying:
        formula = self.formula
        return Varying(self.numbers, lambda: abs(formula()))

    def __repr__(self) -> str:
        return repr(self.formula())

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, reflected=True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, reflected=True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, reflected=True)
    __mod__, __floordiv__ = _arithmetic(operator.mod), _arithmetic(operator.floordiv)
    __truediv__ = _arithmetic(operator.truediv)
    __rtruediv__ = _arithmetic(operator.truediv, reflected=True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __bool__, __int__, __float__ = _conversion(bool), _conversion(int), _conversion(float)
