"""Numbers that a graph works out again for each call, such as a learning rate."""

from __future__ import annotations

from typing import Any

from plait.nn.graph._runtime.formulas import Formula, Numbers, Reader

# A longer one, as a loop in `build` makes, would be slow to work out and would recurse as deeply.
_LARGEST_FORMULA = 100


def _formula_of(number: Any) -> Formula:
    return number.formula if type(number) is Varying else number


def _arithmetic(name: str, *, reflected: bool = False) -> Any:
    def method(self: Varying, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        first, second = (other, self) if reflected else (self, other)
        size = 1 + sum(each.size for each in (first, second) if type(each) is Varying)
        formula = name, _formula_of(first), _formula_of(second)
        if size > _LARGEST_FORMULA:
            return self.numbers.assume(formula)
        return Varying(self.numbers, formula, size)

    return method


def _comparison(name: str) -> Any:
    def method(self: Varying, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        return self.numbers.assume((name, self.formula, _formula_of(other)))

    return method


def _conversion(name: str) -> Any:
    def method(self: Varying) -> Any:
        return self.numbers.assume((name, self.formula))

    return method


class Varying:
    """Stands for a number in traced code. An op takes it as a run-time operand.

    Arithmetic gives another. A branch on it, or its use as a plain number, becomes a condition of
    the plan, so the graph is traced again when that would come out differently.
    """

    def __init__(self, numbers: Numbers, formula: Formula, size: int = 0) -> None:
        self.numbers, self.formula, self.size = numbers, formula, size
        self._slot: tuple[Reader, int] | None = None

    # It passes for a float without being one: `math` would read a subclass's value unseen.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    def _value_and_index(self) -> tuple[Any, int]:
        """The binding calls this when the number is given to an op."""
        if self._slot is None:
            self._slot = self.numbers.reader(self.formula), len(self.numbers.formulas)
            self.numbers.formulas.append(self.formula)
        return self._slot[0](), self._slot[1]

    def _value(self) -> Any:
        return self.numbers.reader(self.formula)()

    def _assumed(self) -> Any:
        return self.numbers.assume(self.formula)

    def __format__(self, specification: str) -> str:
        return format(self._assumed(), specification)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Varying:
        return Varying(self.numbers, ("abs", self.formula), self.size + 1)

    def __repr__(self) -> str:
        return repr(self._value())

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", reflected=True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", reflected=True)
    __pow__, __rpow__ = _arithmetic("pow"), _arithmetic("pow", reflected=True)
    __mod__, __floordiv__ = _arithmetic("mod"), _arithmetic("floordiv")
    __truediv__, __rtruediv__ = _arithmetic("truediv"), _arithmetic("truediv", reflected=True)
    __eq__, __ne__ = _comparison("eq"), _comparison("ne")
    __lt__, __le__ = _comparison("lt"), _comparison("le")
    __gt__, __ge__ = _comparison("gt"), _comparison("ge")
    __bool__, __int__, __float__ = _conversion("bool"), _conversion("int"), _conversion("float")
