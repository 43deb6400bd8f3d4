"""Helpers that stand on the rest of plait."""

from plait.utils import global_view

__all__ = ["global_view"]
