"""Starting and ending a job of several ranks."""

from plait._job.lifecycle import abort

__all__ = ["abort"]
