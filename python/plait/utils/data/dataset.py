"""Datasets, and the ways to combine them."""

from __future__ import annotations

import bisect
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from plait import _C
from plait._tensor import Tensor
from plait.utils.data._seeds import permutation

__all__ = [
    "ChainDataset", "ConcatDataset", "Dataset", "IterableDataset", "StackDataset", "Subset",
    "TensorDataset", "random_split",
]  # fmt: skip

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)


def _parts(dataset: Any, kind: type) -> list[Any]:
    """A sum of many datasets stays flat, or reading it would recurse once for each."""
    parts = getattr(dataset, "datasets", None)
    return parts if type(dataset) is kind and isinstance(parts, list) else [dataset]


class Dataset(Generic[_T_co]):
    """Samples by index. A subclass defines `__getitem__`, and usually `__len__`.

    It may also define `__getitems__`, which takes a list of indices and returns their samples.
    """

    def __getitem__(self, index: Any) -> _T_co:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")

    def __add__(self, other: Dataset[_T_co]) -> Dataset[_T_co]:
        return ConcatDataset([*_parts(self, ConcatDataset), *_parts(other, ConcatDataset)])


class IterableDataset(Dataset[_T_co], Iterable[_T_co]):
    """A stream of samples. Each worker of a loader iterates a copy; see `get_worker_info`."""

    def __add__(self, other: Dataset[_T_co]) -> Dataset[_T_co]:
        return ChainDataset([*_parts(self, ChainDataset), *_parts(other, ChainDataset)])


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Sample `i` is the tuple of row `i` of each tensor."""

    def __init__(self, *tensors: Tensor) -> None:
        if len({len(each) for each in tensors}) != 1:
            shapes = [tuple(each.shape) for each in tensors]
            raise AssertionError(f"TensorDataset: needs tensors of one length, not {shapes}")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(each[index] for each in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class StackDataset(Dataset[Any]):
    """Sample `i` is a tuple, or by keyword a dict, of sample `i` of each dataset."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if bool(args) == bool(kwargs):
            raise ValueError("StackDataset: give datasets either by position or by keyword")
        lengths = [len(each) for each in args or kwargs.values()]
        if len(set(lengths)) != 1:
            raise ValueError(f"StackDataset: needs datasets of one length, not {lengths}")
        self.datasets = args or kwargs
        self._length = lengths[0]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self.datasets, dict):
            return {key: each[index] for key, each in self.datasets.items()}
        return tuple(each[index] for each in self.datasets)

    def __len__(self) -> int:
        return self._length


class ConcatDataset(Dataset[_T_co]):
    """Datasets one after another."""

    def __init__(self, datasets: Iterable[Dataset[_T_co]]) -> None:
        self.datasets: list[Any] = list(datasets)
        if not self.datasets:
            raise AssertionError("ConcatDataset: needs at least one dataset")
        if any(isinstance(each, IterableDataset) for each in self.datasets):
            raise AssertionError("ConcatDataset: takes no IterableDataset; use ChainDataset")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> _T_co:
        if not -len(self) <= index < len(self):
            error = ValueError if index < 0 else IndexError
            raise error(f"ConcatDataset: index {index} is out of range for {len(self)} samples")
        index %= len(self)
        part = bisect.bisect_right(self.cumulative_sizes, index)
        sample: _T_co = self.datasets[part][index - (part and self.cumulative_sizes[part - 1])]
        return sample

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ChainDataset(IterableDataset[_T_co]):
    """Streams one after another."""

    def __init__(self, datasets: Iterable[Dataset[_T_co]]) -> None:
        self.datasets: Iterable[Any] = datasets

    def __iter__(self) -> Iterator[_T_co]:
        for each in self.datasets:
            if not isinstance(each, IterableDataset):
                raise AssertionError(f"ChainDataset: a {type(each).__name__} is no IterableDataset")
            yield from each

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


class Subset(Dataset[_T_co]):
    """The samples of a dataset at some indices."""

    def __init__(self, dataset: Dataset[_T_co], indices: Sequence[int]) -> None:
        self.dataset = dataset
        self.indices = indices

    def __getitem__(self, index: Any) -> _T_co:
        if isinstance(index, list):
            return self.dataset[[self.indices[each] for each in index]]
        return self.dataset[self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


def random_split(
    dataset: Dataset[_T], lengths: Sequence[int | float], generator: _C.Generator | None = None
) -> list[Subset[_T]]:
    """Disjoint random subsets of these lengths, or of these fractions if they add up to 1.

    Ranks get the same subsets only if they have seeded the generator alike.
    """
    total = len(dataset)  # type: ignore[arg-type]
    counts = list(lengths)
    if any(each < 0 for each in counts):
        raise ValueError(f"random_split: the lengths {counts} include a negative one")
    if math.isclose(sum(counts), 1):
        counts = [math.floor(total * each) for each in counts]
        for spare in range(total - int(sum(counts))):
            counts[spare % len(counts)] += 1
        if 0 in counts:
            warnings.warn(f"random_split: subset {counts.index(0)} is empty", stacklevel=2)
    if sum(counts) != total or any(each % 1 for each in counts):
        raise ValueError(
            f"random_split: the lengths {counts} must be whole numbers that add up to the "
            f"dataset's {total}, or fractions that add up to 1"
        )
    order = permutation(total, generator).tolist()
    bounds = itertools.accumulate(map(int, counts), initial=0)
    return [Subset(dataset, order[first:end]) for first, end in itertools.pairwise(bounds)]
