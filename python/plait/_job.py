"""Ties a rank's part in its job to the life of the interpreter."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import NoReturn

from plait import _C

_ExceptHook = Callable[[type[BaseException], BaseException, TracebackType | None], object]

_PACKAGE = os.path.dirname(__file__) + os.sep
_LONGEST_LINE = 500
_MOST_LINES = 1000
_INTERRUPTED = 130


def install() -> None:
    """Called once, at import. A script that runs alone gets no thread and no hook."""
    atexit.register(_finish)
    if not _is_in_job() or _is_starting_launcher() or _C.is_bystander():
        return
    # Programs that this rank starts inherit its RANK. This tells them that the place is taken.
    os.environ["PLAIT_RANK_OWNER"] = _C.embed_job(_locate)
    sys.excepthook = partial(_report_exception, sys.excepthook)
    # The heartbeat starts now, so that a rank is watched before its first transfer. Deeper under a
    # launcher, this may be a helper that the real rank ran first, so it joins only on need.
    if os.environ.get("PLAIT_LAUNCHER_PID") in (None, str(os.getppid())):
        with contextlib.suppress(RuntimeError):  # It is raised again if the job is ever needed.
            _C.join_job()


def abort(message: str, status: int = 1) -> NoReturn:
    """End the whole job, showing `message` once whether one rank calls this or all do.

    There is no traceback. The message goes to stderr, or to stdout if `status` is 0, as for a
    `--help` text. Every rank exits by `SystemExit`, and the job's exit status is `status`.
    """
    if not isinstance(status, int) or not 0 <= status <= 255:
        raise ValueError(f"abort: status must be an integer from 0 to 255, not {status!r}")
    message = str(message).removesuffix("\n")
    _flush()
    verdict = _C.abort_job(_encodable(message[:500_000]), status) if _is_reported() else None
    if verdict is None and message:
        print(message, file=sys.stderr if status else sys.stdout)
    raise SystemExit(status if verdict is None else verdict)


def _is_in_job() -> bool:
    world_size = os.environ.get("WORLD_SIZE")
    return bool(world_size) and (world_size != "1" or "PLAIT_LAUNCHER_PID" in os.environ)


def _is_reported() -> bool:
    """Whether the job prints the report. It does not if RANK was set only after the import."""
    return _is_in_job() and "PLAIT_RANK_OWNER" in os.environ


def _is_starting_launcher() -> bool:
    return sys.argv[:1] == ["-m"] and "plait.distributed.launch" in sys.orig_argv


def _finish() -> None:
    if not _is_in_job():
        return
    _flush()
    # A rank that could never join has raised that error already, or did not need the job.
    with contextlib.suppress(RuntimeError, ValueError, KeyboardInterrupt):
        _C.finish_job()


def _report_exception(
    previous: _ExceptHook,
    kind: type[BaseException],
    error: BaseException,
    frames: TracebackType | None,
) -> None:
    """Hands the exception to the job, which shows only the first cause."""
    verdict = None
    if not (sys.flags.inspect or hasattr(sys, "ps1")):  # At a prompt, the rank lives on.
        _flush()
        status = _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
        with contextlib.suppress(RuntimeError, KeyboardInterrupt):
            verdict = _C.fail_job(*_describe(error.with_traceback(frames)), status)
    if verdict is None or previous is not sys.__excepthook__:
        previous(kind, error, frames)
    if verdict is not None and isinstance(error, KeyboardInterrupt):
        raise SystemExit(_INTERRUPTED)  # Python forgets the Ctrl-C if a hook imports a module.


def _describe(error: BaseException) -> tuple[str, str]:
    """The exception in one line, and its traceback without the heading."""
    import traceback  # Importing it costs milliseconds that a sound job need not spend.

    # A syntax error starts with indented lines that quote the source.
    own_lines = "".join(traceback.format_exception_only(error)).splitlines()
    summary = next(line for line in own_lines if not line.startswith(" "))
    text = "".join(traceback.format_exception(error))
    return _abridged(summary), _abridged(text.removeprefix("Traceback (most recent call last):\n"))


def _locate() -> tuple[str, str]:
    """The main thread's line and stack in the user's code. It is called on another thread."""
    import traceback

    innermost = sys._current_frames()[threading.main_thread().ident or 0]
    stack = [
        frame
        for frame in traceback.extract_stack(innermost)
        if not frame.filename.startswith((_PACKAGE, "<frozen "))
    ]
    if not stack:
        return "", ""
    line = f"{os.path.basename(stack[-1].filename)}:{stack[-1].lineno}"
    return _encodable(line), _abridged("".join(traceback.format_list(stack)))


def _abridged(text: str) -> str:
    """Short enough for one message to the coordinator, whatever an exception holds."""
    lines = text.splitlines()
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = ["..."]
    cut = (line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + "..." for line in lines)
    return _encodable("\n".join(cut))


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _flush() -> None:
    """So that what the rank has printed comes before the report."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
