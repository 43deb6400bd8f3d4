"""The questions that a script asks before it chooses a device."""


def is_available() -> bool:
    """False: this build has no CUDA back end."""
    return False


def device_count() -> int:
    """The number of GPUs that this build can use."""
    return 0
