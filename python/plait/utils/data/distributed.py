"""The sampler for programs whose batches are local tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sized

import numpy as np

from plait import _C
from plait.utils.data._seeds import permutation
from plait.utils.data.sampler import Sampler

__all__ = ["DistributedSampler"]


class DistributedSampler(Sampler[int]):
    """Every `num_replicas`-th index of an order that all ranks share, from the `rank`-th on.

    All ranks get as many: the order starts again to fill up, or with `drop_last` is cut short.
    A loader with a placement needs no such sampler, and repeats no sample.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.num_replicas = _C.world_size() if num_replicas is None else num_replicas
        self.rank = _C.rank() if rank is None else rank
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(
                f"DistributedSampler: rank {self.rank} is not one of {self.num_replicas} replicas"
            )
        self.dataset, self.shuffle, self.seed, self.drop_last = dataset, shuffle, seed, drop_last
        self.epoch = 0
        each, rest = divmod(len(dataset), self.num_replicas)
        self.num_samples = each + (rest > 0 and not drop_last)
        self.total_size = self.num_samples * self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        """Selects the order. Without a call, every pass has the same one."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        size, generator = len(self.dataset), _C.Generator().manual_seed(self.seed + self.epoch)
        order = permutation(size, generator) if self.shuffle else np.arange(size)
        return map(int, np.resize(order, self.total_size)[self.rank :: self.num_replicas])

    def __len__(self) -> int:
        return self.num_samples
