"""Helpers that stand on the rest of plait."""

from plait.utils import dlpack, global_view

__all__ = ["dlpack", "global_view"]
