"""Saving and resuming a job: each rank writes its own regions, and any layout can load them.

docs/checkpoints.md says what a failure leaves behind, and docs/formats.md has the format.
"""

from plait.checkpoint._export import export
from plait.checkpoint._folder import exists
from plait.checkpoint._index import CheckpointError
from plait.checkpoint._load import load
from plait.checkpoint._save import PendingSave, save

__all__ = ["CheckpointError", "PendingSave", "exists", "export", "load", "save"]
