"""NumPy's names for PyTorch's keywords."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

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
