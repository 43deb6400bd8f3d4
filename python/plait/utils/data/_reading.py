"""Reading one batch, or a rank's rows of it. This runs in the rank or in one of its workers."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from plait import _C
from plait._global_mode import global_mode
from plait._ops.conversion import from_numpy
from plait._tensor import Tensor
from plait.utils.data._collate import default_collate
from plait.utils.data._failure import Failure
from plait.utils.data._seeds import Generators
from plait.utils.data.dataset import Subset, TensorDataset


class Task(NamedTuple):
    """Batch `number` of the pass with this seed. A stream's next batch has no indices."""

    seed: int
    number: int
    indices: list[Any] | None = None
    order: int = 0


class Piece(NamedTuple):
    """The collated `rows` of a batch of `total` samples, or why there are none.

    `order` is the digest of the batch's indices, and None for a failure that belongs to no batch.
    """

    order: int | None
    value: Any = None
    rows: range = range(0)
    total: int = 0
    failure: Failure | Exception | None = None


class Share(NamedTuple):
    """Which rows of each batch a rank reads."""

    placement: _C.placement
    sbp: tuple[_C.sbp, ...]
    rank: int

    def rows_of(self, total: int) -> range:
        (first,), (count,) = _C.region_in((total,), self.placement, self.sbp, self.rank)
        return range(first, first + count)


def _behind_subsets(dataset: Any, indices: list[Any]) -> tuple[Any, list[Any]]:
    while (
        isinstance(dataset, Subset)
        and type(dataset).__getitem__ is Subset.__getitem__
        and not hasattr(dataset, "__getitems__")
        and not any(isinstance(each, list) for each in indices)
    ):
        dataset, indices = dataset.dataset, [dataset.indices[each] for each in indices]
    return dataset, indices


def digest_of_order(dataset: Any, indices: list[Any]) -> int:
    """Tells whether two ranks, or two runs, mean the same samples."""

    def plain(index: Any) -> Any:
        if isinstance(index, list | tuple):
            return [plain(each) for each in index]
        if hasattr(index, "tolist"):
            return index.tolist()
        # The text of another kind of key may hold an address.
        return index if isinstance(index, int | str | bytes | slice) else None

    with contextlib.suppress(IndexError):  # Reading the batch reports a bad index.
        indices = _behind_subsets(dataset, indices)[1]
    return zlib.crc32(ascii(plain(indices)).encode())


@dataclasses.dataclass
class Reader:
    """Without `is_batched`, a batch is one sample. With a `share`, samples draw by position."""

    dataset: Any
    collate: Callable[[Any], Any]
    is_batched: bool
    batch_size: int | None
    drop_last: bool
    share: Share | None
    _stream: Iterator[Any] | None = None

    def restart(self) -> None:
        self._stream = None

    @global_mode(False)
    def read(self, task: Task) -> Piece | None:
        """None at the end of a stream. An exception is returned, as the pass can go on after it."""
        try:
            with Generators().borrowed() if self.share else contextlib.nullcontext():
                if task.indices is None:
                    return self._read_stream(task)
                return self._read_indices(task, task.indices)
        except Exception as error:
            return Piece(task.order, failure=error)

    def _seed(self, task: Task, row: int) -> None:
        if self.share:
            Generators().seed("sample", task.seed, task.number, row)

    def _rows_of(self, total: int) -> range:
        return self.share.rows_of(total) if self.share else range(total)

    def _collated(self, samples: list[Any]) -> Any:
        return self.collate(samples if self.is_batched else samples[0])

    def _read_stream(self, task: Task) -> Piece | None:
        self._seed(task, 0)
        if self._stream is None:
            self._stream = iter(())  # If the next line fails, the stream ends with that error.
            self._stream = iter(self.dataset)
        wanted = self.batch_size or 1
        samples = list(itertools.islice(self._stream, wanted))
        if len(samples) < (wanted if self.drop_last else 1):
            self._stream = iter(())
            return None
        rows = self._rows_of(len(samples))
        value = self._collated(samples[rows.start : rows.stop]) if rows else None
        return Piece(task.order, value, rows, len(samples))

    def _read_indices(self, task: Task, indices: list[Any]) -> Piece:
        rows = self._rows_of(len(indices))
        if indices and not rows:
            return Piece(task.order, None, rows, len(indices))
        dataset, own = _behind_subsets(self.dataset, indices[rows.start : rows.stop])
        if self._is_row_lookup(dataset, own):
            at = from_numpy(np.array(own, np.int64))
            return Piece(task.order, [each[at] for each in dataset.tensors], rows, len(indices))
        if self.is_batched and getattr(dataset, "__getitems__", None):
            self._seed(task, rows.start)
            samples = dataset.__getitems__(own)
        else:
            samples = []
            for row, index in zip(rows, own, strict=True):
                self._seed(task, row)
                samples.append(dataset[index])
        return Piece(task.order, self._collated(samples), rows, len(indices))

    def _is_row_lookup(self, dataset: Any, indices: list[Any]) -> bool:
        """Whether one op for each tensor gives what collating its rows would."""
        return (
            self.is_batched
            and self.collate is default_collate
            and type(dataset) is TensorDataset
            and all(isinstance(each, Tensor) and each.is_local for each in dataset.tensors)
            and all(isinstance(each, int | np.integer) for each in indices)
        )
