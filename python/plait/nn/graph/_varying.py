"""Numbers that a graph works out again for each call, such as a learning rate."""

from __future__ import annotations

from typing import Any

from plait.nn.graph._formulas import Formula, Numbers, Reader


def _formula_of(number: Any) -> Formula:
    return number.formula if type(number) is Varying else number


def _arithmetic(name: str, *, reflected: bool = False) -> Any:
    def method(self: Varying, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        first, second = (other, self) if reflected else (self, other)
        return Varying(self.numbers, (name, _formula_of(first), _formula_of(second)))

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

    def __init__(self, numbers: Numbers, formula: Formula) -> None:
        self.numbers, self.formula = numbers, formula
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

    def __neg__(self) -> Varying:
        return Varying(self.numbers, ("mul", self.formula, -1))

    def __abs__(self) -> Varying:
        return Varying(self.numbers, ("abs", self.formula))

    def __repr__(self) -> str:
        return repr(self.numbers.reader(self.formula)())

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
