"""Stands for a run-time scalar, such as a learning rate, while `build` is traced."""

from __future__ import annotations

import threading
from typing import Any

from plait import _C
from plait.nn.graph._runtime.scalars import Input, Scalars


def _arithmetic(name: str, *, reflected: bool = False) -> Any:
    def method(self: SymbolicScalar, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        result = self._applied(name, *((other, self) if reflected else (self, other)))
        return result._value() if self._is_elsewhere() else result

    return method


def _comparison(name: str) -> Any:
    def method(self: SymbolicScalar, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        return self._applied(name, self, other)._assumed()

    return method


class SymbolicScalar:
    """An op takes it as a run-time operand, and arithmetic on it gives another.

    A branch on it, or its use as a plain number, becomes a condition of the plan, so the graph is
    traced again when that would come out differently.
    """

    def __init__(self, scalars: Scalars, expression: int, value: Any) -> None:
        self._scalars, self.expression, self._traced_value = scalars, expression, value
        self._number: int | None = None
        self._thread = threading.get_ident()

    @staticmethod
    def of(scalars: Scalars, wanted: Input) -> SymbolicScalar:
        return SymbolicScalar(scalars, scalars.expression_for(wanted), scalars.reader(wanted)())

    # It passes for a float without being one: `math` would read a subclass's value unseen.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    def _is_elsewhere(self) -> bool:
        """Another thread may find it in a variable, and takes it for a plain number."""
        return threading.get_ident() != self._thread

    def _constant(self, value: float) -> SymbolicScalar:
        value = float(value) if abs(value) >= 2**63 else value
        return SymbolicScalar(self._scalars, self._scalars.stored.add_constant(value), value)

    def _applied(self, name: str, *operands: Any) -> SymbolicScalar:
        if self._is_elsewhere():
            values = [x._traced_value if type(x) is SymbolicScalar else x for x in operands]
            result = SymbolicScalar(self._scalars, 0, _C.apply_to_numbers(name, values))
            result._thread = self._thread
            return result
        symbols = [x if type(x) is SymbolicScalar else self._constant(x) for x in operands]
        expression = self._scalars.stored.add_operation(name, [x.expression for x in symbols])
        value = _C.apply_to_numbers(name, [x._traced_value for x in symbols])
        return SymbolicScalar(self._scalars, expression, value)

    def _value(self) -> Any:
        """That in the call that is traced."""
        if self._traced_value is None:
            raise ArithmeticError(
                f"the number at {_C.user_line()} has no value: it divides by zero, overflows, or "
                "is not real"
            )
        return self._traced_value

    def _value_and_index(self) -> tuple[Any, int]:
        """The binding calls this when the number is given to an op."""
        if self._number is None and not self._is_elsewhere():
            self._number = self._scalars.stored.add_number(self.expression)
        return self._value(), self._number or 0

    def _assumed(self) -> Any:
        """Its value. The plan holds only while that stays the same."""
        if not self._is_elsewhere():
            self._scalars.stored.add_condition(self.expression, self._value())
        return self._value()

    def __bool__(self) -> bool:
        return bool(self._applied("bool", self)._assumed())

    def __int__(self) -> int:
        return int(self._applied("int", self)._assumed())

    def __float__(self) -> float:
        return float(self._assumed())

    def __format__(self, specification: str) -> str:
        return format(self._assumed(), specification)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> SymbolicScalar:
        return self._applied("abs", self)

    def __repr__(self) -> str:
        return repr(self._traced_value)

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", reflected=True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", reflected=True)
    __pow__, __rpow__ = _arithmetic("pow"), _arithmetic("pow", reflected=True)
    __mod__, __floordiv__ = _arithmetic("mod"), _arithmetic("floordiv")
    __truediv__, __rtruediv__ = _arithmetic("truediv"), _arithmetic("truediv", reflected=True)
    __eq__, __ne__ = _comparison("eq"), _comparison("ne")
    __lt__, __le__ = _comparison("lt"), _comparison("le")
    __gt__, __ge__ = _comparison("gt"), _comparison("ge")
