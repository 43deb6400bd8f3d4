"""Reading one batch, or a rank's rows of it. This runs in the rank or in one of its workers."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from plait import _C
from plait._core.global_mode import global_mode
from plait._job.errors import ErrorRecord
from plait._ops.conversion import from_numpy
from plait._tensor import Tensor
from plait.utils.data import _comparing
from plait.utils.data._collate import default_collate
from plait.utils.data._fingerprints import Fingerprint, fingerprint_of
from plait.utils.data._seeds import Generators
from plait.utils.data.dataset import Subset, TensorDataset

# Reading these runs no code of the user's, and costs so little that every sample is compared.
_IN_MEMORY = (list, tuple, np.ndarray, Tensor, TensorDataset)


class Task(NamedTuple):
    """Batch `number` of the pass with this seed. A stream's next batch has no indices."""

    seed: int
    number: int
    indices: list[Any] | None = None
    order: int = 0


class Piece(NamedTuple):
    """The collated `rows` of a batch of `total` samples, or why there are none.

    `order` is the digest of the batch's indices, and None for a failure that belongs to no batch.
    `checks` has the fingerprints of rows that another rank has read too.
    """

    order: int | None
    value: Any = None
    rows: range = range(0)
    total: int = 0
    failure: ErrorRecord | Exception | None = None
    task: Task | None = None
    checks: dict[str, Fingerprint] | None = None


class Rereading(NamedTuple):
    """Asks which of the `fields` of some rows are random, and so may differ from `first`."""

    task: Task
    rows: range
    first: Fingerprint
    fields: set[str]


class Share(NamedTuple):
    """Which rows of each batch a rank reads. With `takes_turns`, one rank reads them all."""

    placement: _C.placement
    sbp: tuple[_C.sbp, ...]
    rank: int
    takes_turns: bool

    @property
    def readers(self) -> list[int]:
        ranks: list[int] = self.placement.ranks.ravel().tolist()
        return ranks

    def rows_of(self, number: int, total: int) -> range:
        if self.takes_turns:
            has_turn = self.readers[number % len(self.readers)] == self.rank
            return range(total if has_turn else 0)
        (first,), (count,) = _C.region_in((total,), self.placement, self.sbp, self.rank)
        return range(first, first + count)

    def of_neighbour(self) -> Share:
        """That of the rank whose rows this one checks."""
        readers = self.readers
        return self._replace(rank=readers[readers.index(self.rank) - 1])


def _behind_subsets(dataset: Any, indices: list[Any]) -> tuple[Any, list[Any]]:
    while (
        isinstance(dataset, Subset)
        and type(dataset).__getitem__ is Subset.__getitem__
        and not hasattr(dataset, "__getitems__")
        and not any(isinstance(each, list) for each in indices)
    ):
        dataset, indices = dataset.dataset, [dataset.indices[each] for each in indices]
    return dataset, indices


def reads_many(dataset: Any) -> bool:
    """Whether the dataset takes the indices of a batch in one call."""
    return bool(getattr(_behind_subsets(dataset, [])[0], "__getitems__", None))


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

    def read_all(self, tasks: list[Task]) -> list[Piece]:
        """Nothing at the end of a stream."""
        return [piece for task in tasks if (piece := self._read(task)) is not None]

    @global_mode(False)
    def reread(self, request: Rereading) -> set[str]:
        """The fields that vary. A sample that fails now will fail in its own batch, if ever."""
        task, rows, first, fields = request
        with Generators().borrowed(), contextlib.suppress(Exception):
            if task.indices is None:
                return self._reread_stream(request)
            return _comparing.varying_fields(lambda: self._samples(task, rows), first, fields)
        return fields

    @global_mode(False)
    def _read(self, task: Task) -> Piece | None:
        """An exception is returned, as the pass can go on after it."""
        try:
            with Generators().borrowed() if self.share else contextlib.nullcontext():
                if task.indices is None:
                    return self._read_stream(task)
                return self._read_indices(task, task.indices)
        except Exception as error:
            return Piece(task.order, failure=error)

    def _seed(self, task: Task, row: int | str) -> None:
        if self.share:
            Generators().seed("sample", task.seed, task.number, row)

    def _rows_of(self, task: Task, total: int) -> range:
        return self.share.rows_of(task.number, total) if self.share else range(total)

    def _collated(self, task: Task, samples: list[Any]) -> Any:
        if self.collate is not default_collate:
            self._seed(task, "collate")
        return self.collate(samples if self.is_batched else samples[0])

    def _rows_to_check(self, task: Task, rows: range, total: int) -> list[range]:
        if not self.share or len(self.share.readers) == 1 or _C.is_dry_run():
            return []
        if task.indices is None:
            if task.number * (self.batch_size or 1) < _comparing.FIRST_OF_A_STREAM:
                return [range(total)]
        elif type(_behind_subsets(self.dataset, [])[0]) in _IN_MEMORY:
            theirs = self.share.of_neighbour().rows_of(task.number, total)
            return [each for each in dict.fromkeys([rows, theirs]) if each]
        return _comparing.rows_to_check(task.seed, task.number, total, len(self.share.readers))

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
        rows = self._rows_of(task, len(samples))
        checks = {
            _comparing.name_of(each): fingerprint_of(samples[each.start : each.stop])
            for each in self._rows_to_check(task, rows, len(samples))
        }
        value = self._collated(task, samples[rows.start : rows.stop]) if rows else None
        return Piece(task.order, value, rows, len(samples), None, task, checks)

    def _reread_stream(self, request: Rereading) -> set[str]:
        task, _, first, fields = request
        try:
            twin = copy.deepcopy(self.dataset)  # The pass goes on with the dataset as it is.
        except Exception:  # It can be read only once. A field that agrees will have to do.
            return fields if first.keys() - fields else set()
        count = min(
            max((task.number + 1) * (self.batch_size or 1), 256), _comparing.FIRST_OF_A_STREAM
        )

        def read() -> list[Any]:
            self._seed(task, 0)
            return list(itertools.islice(twin, count))

        return _comparing.varying_fields_of_stream(read, fields)

    def _read_indices(self, task: Task, indices: list[Any]) -> Piece:
        rows = self._rows_of(task, len(indices))
        samples = self._samples(task, rows) if rows else []
        checks = {}
        for some in self._rows_to_check(task, rows, len(indices)):
            # A sample that cannot be read is for the rank that needs it to report.
            with contextlib.suppress(Exception):
                if some == rows:
                    found = samples
                elif some.start in rows and len(some) == 1 and not reads_many(self.dataset):
                    found = [samples[some.start - rows.start]]
                else:
                    found = self._samples(task, some)
                checks[_comparing.name_of(some)] = fingerprint_of(found)
        if not rows:
            value = None if indices else self._collated(task, [])
        elif self._is_row_lookup(*_behind_subsets(self.dataset, indices[rows.start : rows.stop])):
            [value] = samples
        else:
            value = self._collated(task, samples)
        return Piece(task.order, value, rows, len(indices), None, task, checks)

    def _samples(self, task: Task, rows: range) -> list[Any]:
        """Those at some rows of the batch; or for a row lookup, one item that holds them all."""
        indices = task.indices or []
        dataset, own = _behind_subsets(self.dataset, indices[rows.start : rows.stop])
        if self._is_row_lookup(dataset, own):
            at = from_numpy(np.array(own, np.int64))
            return [[each[at] for each in dataset.tensors]]
        if self.is_batched and reads_many(dataset):
            self._seed(task, rows.start)
            samples: list[Any] = dataset.__getitems__(own)
            return samples
        samples = []
        for row, index in zip(rows, own, strict=True):
            if type(dataset) not in _IN_MEMORY:
                self._seed(task, row)
            samples.append(dataset[index])
        return samples

    def _is_row_lookup(self, dataset: Any, indices: list[Any]) -> bool:
        """Whether one op for each tensor gives what collating its rows would."""
        return (
            self.is_batched
            and self.collate is default_collate
            and type(dataset) is TensorDataset
            and all(isinstance(each, Tensor) and each.is_local for each in dataset.tensors)
            and all(isinstance(each, int | np.integer) for each in indices)
        )
