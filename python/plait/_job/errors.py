"""An exception as JSON, so that another rank, or a loader worker's rank, can raise it."""

from __future__ import annotations

import contextlib
import sys
import traceback
from typing import Any, NamedTuple


def name_of_type(kind: type) -> str:
    # A spawned process knows the script by another name.
    return f"{kind.__module__.replace('__mp_main__', '__main__')}:{kind.__qualname__}"


def type_named(name: str) -> Any:
    """The class, or None unless its module is imported here and has it by that name."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None


class ErrorRecord(NamedTuple):
    """The types to try, the exception's own first, the arguments for them, and a note to add."""

    kinds: list[str]
    arguments: list[Any]
    note: str = ""

    @staticmethod
    def of(error: Exception) -> ErrorRecord:
        """A base class stands in for a type that the receiver cannot make."""
        kinds = [name_of_type(kind) for kind in type(error).__mro__]
        if isinstance(error, OSError) and error.errno:
            path = None if error.filename is None else str(error.filename)
            return ErrorRecord(kinds, [error.errno, error.strerror, path])
        is_text = len(error.args) == 1 and isinstance(error.args[0], str)
        return ErrorRecord(kinds, [error.args[0] if is_text else str(error)])

    @staticmethod
    def with_traceback(error: Exception, where: str) -> ErrorRecord:
        """As in PyTorch's loader, a RuntimeError stands in for such a type."""
        kinds, arguments, _ = ErrorRecord.of(error)
        frames = "".join(traceback.format_exception(error)).rstrip()
        return ErrorRecord(kinds[:1], arguments, f"Raised {where}:\n{frames}")

    def error(self) -> Exception:
        """An exception of the first of the types that this process has, and can make."""
        text = ", ".join(map(str, self.arguments))
        error: Exception = RuntimeError(f"{self.kinds[0].partition(':')[2]}: {text}")
        for kind in map(type_named, self.kinds):
            # A StopIteration would end the user's loop in silence.
            if kind and issubclass(kind, Exception) and not issubclass(kind, StopIteration):
                with contextlib.suppress(Exception):
                    error = kind(*self.arguments)
                    break
        if self.note:
            error.add_note(self.note)
        return error
