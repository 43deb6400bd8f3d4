"""The primitives by name, as in `plait.ops.exp(x)`. A new one is here with no further code."""

from plait import _C


def __getattr__(name: str) -> _C.Op:
    try:
        return _C.op(name)
    except ValueError as error:
        raise AttributeError(str(error)) from None


def __dir__() -> list[str]:
    return [op.name for op in _C.all_ops()]
