"""Writing files so that neither a kill nor a power cut can leave half of one under its name."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

Chunks: TypeAlias = Iterable[bytes | memoryview]


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """A failed write names no file, and a draft's name would mean nothing to the user."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno or errno.EIO, error.strerror or str(error), str(path)) from None


def sync_folder(folder: Path) -> None:
    """Makes the names in a folder last, on file systems that offer it."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def write_new(path: Path, chunks: Chunks, final_start: Callable[[], bytes] | None = None) -> None:
    """Makes a file, and returns once its bytes are on the disk.

    `final_start` is called after the last chunk, and gives bytes to write over the first ones.
    """
    with _blaming(path), path.open("xb") as file:
        for chunk in chunks:
            file.write(chunk)
            del chunk  # It would stay alive while the next one is made.
        if final_start is not None:
            file.seek(0)
            file.write(final_start())
        file.flush()
        os.fsync(file.fileno())


def write_atomically(
    path: Path,
    chunks: Chunks,
    draft_name: str | None = None,
    final_start: Callable[[], bytes] | None = None,
) -> None:
    """Writes a draft beside `path`, and renames it. If that fails, `path` stays as it was."""
    with _blaming(path):
        # The rename would replace a link, a device or a pipe, not write through it.
        real = Path(os.path.realpath(path))
        if real.exists() and not real.is_file():
            code = errno.EISDIR if real.is_dir() else errno.EINVAL
            raise OSError(code, "It exists, and is not a regular file")
        draft = real.with_name(draft_name or f".{os.urandom(8).hex()}.safetensors.tmp")
        try:
            write_new(draft, chunks, final_start)
            draft.replace(real)
        except BaseException:
            if os.path.exists(draft):
                draft.unlink()
            raise
        sync_folder(real.parent)
