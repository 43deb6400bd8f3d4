"""Keywords that many functions take alike."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from plait._core import autocast
from plait._ops.arguments import check_fit, deliver

_F = TypeVar("_F", bound=Callable[..., Any])


def numpy_aliases(function: _F) -> _F:
    """Lets `axis=` and `keepdims=` stand for `dim=` and `keepdim=`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            for alias, name in (("axis", "dim"), ("keepdims", "keepdim")):
                if alias in kwargs and name not in kwargs:
                    kwargs[name] = kwargs.pop(alias)
        return function(*args, **kwargs)

    return cast(_F, call)


def with_out(function: _F) -> _F:
    """Lets `out=` name the tensor that takes the result, or a tuple of them for several."""
    op = function.__name__

    @functools.wraps(function)
    def call(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        if out is None:
            return function(*args, **kwargs)
        result = autocast.call_for_writing(function, *args, **kwargs)
        if not isinstance(result, tuple):
            return deliver(op, result, out)
        if not isinstance(out, tuple | list) or len(out) != len(result):
            raise TypeError(f"{op}: out must be a tuple of {len(result)} tensors")
        for each, target in zip(result, out, strict=True):
            check_fit(op, each, target)
        return type(result)(*map(functools.partial(deliver, op), result, out))

    return cast(_F, call)
