"""Helpers that stand on the rest of plait."""

from typing import TYPE_CHECKING

from plait._core import lazy as _lazy
from plait.utils import dlpack, global_view

__all__ = ["checkpoint", "data", "dlpack", "global_view"]

if TYPE_CHECKING:
    from plait.utils import checkpoint, data
_lazy.offer(__name__, ["checkpoint", "data"], {})
