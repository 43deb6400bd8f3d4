"""A checkpoint's folder, and the order of steps that keeps it whole whenever a save is cut short.

Each save has a random tag in the names of its files, so the old checkpoint is untouched
until one rename puts the new index in the place of the old:

    1. Rank 0 writes the new index as a draft.
    2. Each rank writes its shard, which gets its name only when it is on the disk.
    3. A rank that then finds all the shards renames the draft, and deletes the old shards.

Steps 2 and 3 need no message between ranks, so a thread can take them while training goes on.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
from pathlib import Path
from typing import NamedTuple

from plait._io import durable
from plait.checkpoint._index import INDEX_NAME, CheckpointError, read_index

_DRAFT_INDEX = re.compile(r"plait-index-[0-9a-f]{16}\.draft")
_SHARD = re.compile(r"shard-[0-9a-f]{16}-\d+\.safetensors(\.draft)?")


def exists(path: str | os.PathLike[str]) -> bool:
    """Whether a save to this folder has ever been completed. It does not check for damage."""
    return os.path.lexists(Path(path, INDEX_NAME))


def is_own(name: str) -> bool:
    """Whether a save could have made a file of this name."""
    return name == INDEX_NAME or bool(_DRAFT_INDEX.fullmatch(name) or _SHARD.fullmatch(name))


def shard_name(tag: str, rank: int) -> str:
    """The file that a rank writes in the save with this tag."""
    return f"shard-{tag}-{rank}.safetensors"


def prepare(folder: Path) -> None:
    """Makes the folder, or checks that it is ours and frees the room that cut-off saves took."""
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for made in missing:
        durable.sync_folder(made.parent)
    names = [name for name in os.listdir(folder) if name[0] != "." and name != "lost+found"]
    foreign = sorted(name for name in names if not is_own(name))
    if foreign and not exists(folder):
        cause = f"Not a checkpoint: it holds {foreign[0]!r}. Save to a new or an empty folder"
        raise FileExistsError(errno.EEXIST, cause, str(folder))
    sweep(folder)


def sweep(folder: Path) -> None:
    """Deletes the files of every save but the one that the index names, and no other file."""
    names = os.listdir(folder)
    # A save without its draft can never be completed, so no index will come to name its shards.
    for name in filter(_DRAFT_INDEX.fullmatch, names):
        (folder / name).unlink(missing_ok=True)
    try:
        in_use = set(read_index(folder).files)
    except FileNotFoundError:
        in_use = set()
    except CheckpointError:
        return  # There is no telling which shards it needs, and they may yet be rescued.
    # If the index's rename were lost in a power cut, the old shards would be needed again.
    durable.sync_folder(folder)
    for name in filter(_SHARD.fullmatch, names):
        if name not in in_use:
            (folder / name).unlink(missing_ok=True)


class Attempt(NamedTuple):
    """One save to a folder."""

    folder: Path
    tag: str
    files: list[str]

    @property
    def draft(self) -> Path:
        """The new index, until the save is complete."""
        return self.folder / f"plait-index-{self.tag}.draft"

    def begin(self, index: bytes) -> None:
        """Step 1."""
        try:
            durable.write_new(self.draft, [index])
        except OSError:
            self.draft.unlink(missing_ok=True)
            raise

    def check_visible(self, rank: int) -> None:
        """Raises unless this rank sees the draft. Elsewhere, its shard would go unnoticed."""
        if not self.draft.exists():
            # NFS remembers that a name was missing, until the folder above it is opened again.
            for parent in reversed(self.draft.parents):
                with contextlib.suppress(OSError):
                    os.close(os.open(parent, os.O_RDONLY))
        if not self.draft.exists():
            raise CheckpointError(
                f"{self.folder}: rank {rank} on {os.uname().nodename} does not see what rank 0 "
                "wrote there; save to a folder that all machines share, and that no other job uses"
            )

    def write_shard(self, rank: int, chunks: durable.Chunks) -> None:
        """Step 2."""
        name = shard_name(self.tag, rank)
        durable.write_atomically(self.folder / name, chunks, f"{name}.draft")

    def commit_if_complete(self) -> None:
        """Step 3. Several ranks may take it at once; the draft can be renamed only once."""
        if not set(self.files) <= set(os.listdir(self.folder)):
            return
        durable.sync_folder(self.folder)
        try:
            self.draft.replace(self.folder / INDEX_NAME)
        except FileNotFoundError:
            return
        durable.sync_folder(self.folder)
        self.tidy()

    def confirm(self) -> None:
        """Once every rank has written, raises unless this save is now the folder's checkpoint."""
        # A network file system may have shown each writer a listing without the others' shards.
        self.commit_if_complete()
        if not exists(self.folder) or read_index(self.folder).files != self.files:
            raise CheckpointError(
                f"{self.folder}: the save's files are not all there; every rank must see the same "
                "folder, and no other job may save to it"
            )

    def tidy(self) -> None:
        """Deletes what is not needed. If that fails, the next save tries again."""
        with contextlib.suppress(OSError):
            sweep(self.folder)
