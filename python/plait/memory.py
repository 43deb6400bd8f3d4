"""How much memory this rank's tensors take."""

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
