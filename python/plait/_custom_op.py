"""Ops on global tensors, written as functions on their regions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from plait import _C
from plait._core.global_mode import global_mode
from plait._tensor import Tensor

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def custom_op(
    rule: str,
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Turns a function on local regions into an op on global tensors.

    `rule` names the axes of the tensor arguments and results, as in `"m k, k n -> m n"`. Any named
    axis may be split, and one that a result lacks leaves it a partial sum; `k!` is never split.
    Other arguments pass through. Autograd follows the ops inside, which may not box.

    A call inside that would box raises `RecursiveBoxingError`. Convert that tensor beforehand, or
    pass it as an argument.
    """
    if not isinstance(rule, str):
        raise TypeError('custom_op needs a rule, as in @custom_op("m k, k n -> m n")')

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        name = getattr(function, "__name__", type(function).__name__)
        op = _C.CustomOp(name, rule)
        on_regions: Callable[..., Any] = function

        @functools.wraps(function)
        def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            given: dict[Any, Any] = dict(enumerate(args)) | kwargs
            places = [place for place, value in given.items() if isinstance(value, Tensor)]

            def body(*regions: Tensor) -> list[Tensor]:
                local = given | dict(zip(places, regions, strict=True))
                positional = [local.pop(index) for index in range(len(args))]
                with global_mode(False):
                    result = on_regions(*positional, **local)
                results = list(result) if isinstance(result, tuple | list) else [result]
                if not all(isinstance(one, Tensor) for one in results):
                    raise TypeError(f"{name} must return a tensor, or a tuple of them")
                return results

            results = op(body, [given[place] for place in places])
            return cast(_Result, results[0] if len(results) == 1 else tuple(results))

        return call

    return decorate
