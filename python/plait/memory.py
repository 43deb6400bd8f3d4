"""How much memory this rank's tensors take, and the planner that packs them in a graph."""

from collections.abc import Iterable, Sequence

from plait import _C


def peak() -> int:
    """The most bytes of tensors that this rank has held at once."""
    return _C.memory_peak()


def held() -> int:
    """The bytes of tensors that this rank holds now."""
    return _C.memory_held()


def reset_peak() -> None:
    """Starts `peak` again from what is held now."""
    _C.reset_memory_peak()


def pack(buffers: Iterable[Sequence[int]], seconds: float | None = None) -> list[int]:
    """An offset for each `(first, end, size)`, such that no two that are live together overlap.

    Lifetimes are half-open. With no time given it takes a fixed count of steps, and always gives
    the same result.
    """
    return _C.pack([(first, end, size) for first, end, size in buffers], seconds)
