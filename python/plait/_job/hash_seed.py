"""One order for sets of strings on all ranks, in a job that `plait launch` did not start.

Python draws the seed of its hashes before any import, so the only way to another is to start again.
"""

from __future__ import annotations

import os
import sys
import threading
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_WARNING = (
    "plait: warning: PYTHONHASHSEED is not set, so each rank loops over a set of strings in "
    "another order. Set PYTHONHASHSEED=0 for the job, or import plait at the top of the script"
)


def start_again_if_unset() -> None:
    """Runs the script anew with the launcher's seed, provided that it has done nothing yet."""
    # The second test keeps it from starting for ever, whatever /proc shows.
    if _is_unset() and os.environ.get("PYTHONHASHSEED") != "0" and _has_only_imported():
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {"PYTHONHASHSEED": "0"})


def warn_if_unset() -> None:
    if _is_unset() and "PLAIT_LAUNCHER_PID" not in os.environ:
        print(_WARNING, file=sys.stderr)


def _is_unset() -> bool:
    """A value that the script itself has put into `os.environ` came too late."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = os.fsdecode(file.read()).split("\0")
    except OSError:
        return False
    given = dict(each.partition("=")[::2] for each in entries)
    return given.get("PYTHONHASHSEED", "") in ("", "random")


def _has_only_imported() -> bool:
    """Whether all that has run is the import of installed packages, which may safely run twice."""
    if sys.flags.ignore_environment or sys.flags.inspect or sys.gettrace() or not sys.executable:
        return False
    # MPI can be initialised only once.
    if threading.active_count() > 1 or "mpi4py.MPI" in sys.modules:
        return False
    importers = set()
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        path = frame.f_code.co_filename
        if not path.startswith((_PACKAGE, "<frozen ")):
            if not _is_at_first_imports(frame):
                return False
            importers.add(path)
        frame = frame.f_back
    paths = (vars(each).get("__file__") for each in list(sys.modules.values()) if _is_module(each))
    return bool(importers) and all(path in importers or _is_installed(path) for path in paths)


def _is_module(value: object) -> bool:
    return type(value) is type(sys)


def _is_at_first_imports(frame: FrameType) -> bool:
    import dis

    code = frame.f_code
    # A script from stdin or a pipe cannot be read again.
    if code.co_name != "<module>" or not (os.path.isfile(code.co_filename) or sys.argv[0] == "-c"):
        return False
    done = [each.opname for each in dis.get_instructions(code) if each.offset <= frame.f_lasti]
    return not any(name.startswith("CALL") and "INTRINSIC" not in name for name in done)


def _is_installed(path: str | None) -> bool:
    standard = os.path.dirname(os.__file__) + os.sep
    return not path or path.startswith((standard, _PACKAGE)) or f"-packages{os.sep}" in path
