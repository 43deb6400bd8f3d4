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
from typing import TYPE_CHECKING, NoReturn

from plait import _C

if TYPE_CHECKING:
    from traceback import FrameSummary

_ExceptHook = Callable[[type[BaseException], BaseException, TracebackType | None], object]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LONGEST_LINE = 500
_MOST_LINES = 1000
_INTERRUPTED = 130


def prepare() -> None:
    """Called once, at import, before anything reads the rank's place."""
    for name in _C.forget_outer_job():
        os.environ.pop(name, None)


def install() -> None:
    """Called once, at import. A script that runs alone gets no thread and no hook."""
    if not _is_starting_launcher() and _C.has_external_launcher():
        _fill_in_for_launcher()
    is_rank = _is_in_job() and not _is_starting_launcher() and not _C.is_child_process()
    if is_rank:
        # Its exit handler waits for the rank's children, perhaps for ever. Handlers run last to
        # first, so the job now hears that the rank has left before that.
        import multiprocessing.util  # noqa: F401
    atexit.register(_finish)
    if not is_rank:
        return
    # Programs that this rank starts inherit its RANK. This tells them that the place is taken.
    os.environ["PLAIT_RANK_OWNER"] = _C.set_job_callbacks(_locate, hash("plait"))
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
    job_status = _C.abort_job(_encodable(message[:500_000]), status) if _is_reported() else None
    if job_status is None and message:
        print(message, file=sys.stderr if status else sys.stdout)
    raise SystemExit(status if job_status is None else job_status)


def _fill_in_for_launcher() -> None:
    """Does under mpirun, srun or torchrun what `plait launch` does for its ranks."""
    place = {"RANK": _C.rank(), "LOCAL_RANK": _C.local_rank(), "WORLD_SIZE": _C.world_size()}
    os.environ.update({name: str(value) for name, value in place.items()})
    if not os.environ.get("OMP_NUM_THREADS"):
        _C.set_num_threads(_C.core_share())


def _is_in_job() -> bool:
    world_size = os.environ.get("WORLD_SIZE")
    return bool(world_size) and (world_size != "1" or "PLAIT_LAUNCHER_PID" in os.environ)


def _is_reported() -> bool:
    """Whether the job prints the report. It does not if RANK was set only after the import."""
    return _is_in_job() and "PLAIT_RANK_OWNER" in os.environ


def _is_starting_launcher() -> bool:
    return sys.argv[:1] == ["-m"] and "plait.distributed.launch" in sys.orig_argv


def _uncaught_exception() -> BaseException | None:
    """The one that ended the script. A test runner or a prompt also sets `sys.last_value`."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None or error.__traceback__ is None or _is_at_prompt():
        return None
    return error if error.__traceback__.tb_frame.f_back is None else None


def _is_at_prompt() -> bool:
    return bool(sys.flags.inspect) or hasattr(sys, "ps1")


def _fail(error: BaseException) -> int | None:
    """Hands the exception to the job, and gives the job's exit status if it took it."""
    _flush()
    status = _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    with contextlib.suppress(RuntimeError, KeyboardInterrupt):
        return _C.fail_job(*_describe(error), status)
    return None


def _finish() -> None:
    if not _is_in_job() and not os.environ.get("PLAIT_PROFILE"):
        return
    # The script may have put an exception hook of its own in the place of ours.
    if _is_reported() and (error := _uncaught_exception()) is not None:
        _fail(error)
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
    """The job shows only the first cause. At a prompt, the rank lives on."""
    job_status = None if _is_at_prompt() else _fail(error.with_traceback(frames))
    if job_status is None or previous is not sys.__excepthook__:
        previous(kind, error, frames)
    if job_status is not None and isinstance(error, KeyboardInterrupt):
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
    """The rank's line, and its stack followed by any exception that it is handling.

    It is called on another thread.
    """
    import traceback

    # After the main thread's end, Python waits for the other threads that are not daemons.
    main = threading.main_thread()
    others = (each for each in threading.enumerate() if each is not main and not each.daemon)
    thread = main if main.is_alive() else next(others, main)
    stack = _users_part(traceback.extract_stack(sys._current_frames()[thread.ident or 0]))
    if not stack:
        return "", ""
    text = "".join(traceback.format_list(stack))
    handled: object = sys._current_exceptions().get(thread.ident or 0)
    error = handled[1] if isinstance(handled, tuple) else handled  # A tuple before Python 3.12.
    if isinstance(error, BaseException):
        origin = _users_part(traceback.extract_tb(error.__traceback__))
        text += f"{_describe(error)[0]}, from {_line_of(origin[-1])}" if origin else ""
    return _encodable(_line_of(stack[-1])), _abridged(text)


def _users_part(stack: list[FrameSummary]) -> list[FrameSummary]:
    return [frame for frame in stack if not frame.filename.startswith((_PACKAGE, "<frozen "))]


def _line_of(frame: FrameSummary) -> str:
    return f"{os.path.basename(frame.filename)}:{frame.lineno}"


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
