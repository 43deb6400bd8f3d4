"""An exception as plain data, so that another process can raise it."""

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


class Failure(NamedTuple):
    """What went wrong in loading a batch, and the text that says where."""

    kind: str
    message: str
    origin: str

    @staticmethod
    def of(error: Exception, where: str) -> Failure:
        is_text = len(error.args) == 1 and isinstance(error.args[0], str)
        frames = "".join(traceback.format_exception(error)).rstrip()
        message = error.args[0] if is_text else str(error)
        return Failure(name_of_type(type(error)), message, f"Raised {where}:\n{frames}")

    def error(self) -> Exception:
        """Of the same type if that can be made from a message, and else a RuntimeError."""
        error: Exception = RuntimeError(f"{self.kind.partition(':')[2]}: {self.message}")
        kind = type_named(self.kind)
        # A StopIteration would end the user's loop in silence.
        if kind and issubclass(kind, Exception) and not issubclass(kind, StopIteration):
            with contextlib.suppress(Exception):
                error = kind(self.message)
        if self.origin:
            error.add_note(self.origin)
        return error
