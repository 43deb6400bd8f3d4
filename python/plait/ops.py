"""The primitives by name, as in `plait.ops.exp(x)`. A new one is here with no further code."""

from typing import TYPE_CHECKING

from plait import _C

globals().update({op.name: op for op in _C.all_ops()})

# At run time it would keep Python from caching the look-ups of this module's names.
if TYPE_CHECKING:

    def __getattr__(name: str) -> _C.Op: ...


def __dir__() -> list[str]:
    return [op.name for op in _C.all_ops()]
