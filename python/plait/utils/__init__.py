"""Helpers that stand on the rest of plait."""

from typing import TYPE_CHECKING

from plait import _lazy
from plait.utils import dlpack, global_view

__all__ = ["data", "dlpack", "global_view"]

if TYPE_CHECKING:
    from plait.utils import data
_lazy.offer(__name__, ["data"], {})
