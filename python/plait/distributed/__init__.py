"""Starting and ending a job of several ranks."""

from plait._job import abort

__all__ = ["abort"]
