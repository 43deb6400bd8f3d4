"""Data parallelism for modules of local tensors."""

from plait.nn.parallel.distributed import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
