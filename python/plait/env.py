"""This process's place in its job."""

from plait import _C
from plait._placement import all_devices


def get_rank() -> int:
    """This process's number, from 0."""
    return _C.rank()


def get_world_size() -> int:
    """How many ranks the job has."""
    return _C.world_size()


def get_local_rank() -> int:
    """This process's number among those on its machine."""
    return _C.local_rank()


def get_node_size() -> int:
    """How many machines the job has."""
    return _C.node_count()


def all_device_placement(device_type: str) -> _C.placement:
    """Every rank of the job, in a line."""
    return all_devices(device_type)
