"""Helpers that stand on the rest of plait."""

from importlib import import_module
from typing import TYPE_CHECKING

from plait.utils import dlpack, global_view

__all__ = ["data", "dlpack", "global_view"]

if TYPE_CHECKING:
    from plait.utils import data
else:

    def __getattr__(name):
        """`data` is imported on first use, which keeps `import plait` quick."""
        if name != "data":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.data")

    def __dir__():
        return sorted({*globals(), *__all__})
