"""The questions that a script asks before it chooses a device."""


def is_available() -> bool:
    """False: this build has no CUDA back end."""
    return False


def device_count() -> int:
    """The number of GPUs that this build can use."""
    return 0


def manual_seed_all(seed: int) -> None:
    """Seeds the generator of each GPU. As in PyTorch, that is no error where there are none."""


manual_seed = manual_seed_all


def empty_cache() -> None:
    """Frees the cached memory of each GPU. As in PyTorch, that is no error where there are none."""
