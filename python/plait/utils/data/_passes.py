"""One pass of a loader over its data, and the position in it that a checkpoint keeps."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from plait._core.global_mode import global_mode
from plait._job.errors import ErrorRecord
from plait.utils.data._reading import Piece, Reader, Rereading, Task, digest_of_order
from plait.utils.data._seeds import Generators
from plait.utils.data._workers import Pool

if TYPE_CHECKING:
    from plait.utils.data.dataloader import DataLoader


@dataclasses.dataclass
class Position:
    """How many batches of the pass with this seed the program has had, and the last one's order."""

    seed: int
    batches: int = 0
    order: int | None = None


def _tasks(source: Any, reader: Reader, generators: Generators, seed: int) -> Iterator[Task]:
    """The sampler draws by position, so it gives the same on every rank and after a resume."""
    batches = None
    for number in itertools.count():
        with global_mode(False), generators.borrowed():
            generators.seed("order", seed, number)
            batches = iter(source) if batches is None else batches
            taken = [list(x) if reader.is_batched else [x] for x in itertools.islice(batches, 1)]
        if not taken:
            return
        yield Task(seed, number, taken[0], digest_of_order(reader.dataset, taken[0]))


def _after(position: Position, tasks: Iterator[Task]) -> Iterator[Task]:
    if position.batches:
        last = next(itertools.islice(tasks, position.batches - 1, None), None)
        if last is None or position.order not in (None, last.order):
            raise RuntimeError(
                f"DataLoader: cannot resume after batch {position.batches}, as the samples come in "
                "another order than when the state was saved. Build the dataset and the sampler as "
                "then, with the same seed for random_split and the same set_epoch"
            )
    yield from tasks


def _in_rounds(tasks: Iterator[Task], size: int) -> Iterator[list[Task]]:
    while some := list(itertools.islice(tasks, size)):
        yield some


def _read_here(reader: Reader, rounds: Iterator[list[Task]]) -> Iterator[Piece]:
    for tasks in rounds:
        if not (pieces := reader.read_all(tasks)):
            return
        while pieces:
            yield pieces.pop(0)


def _raising(error: Exception) -> Iterator[Piece]:
    yield from ()
    raise error


class Pass:
    """The iterator of a loader. After a sample's error it can go on with the next batch."""

    def __init__(self, loader: DataLoader[Any], position: Position) -> None:
        self._loader = loader
        self._joiner = loader._joiner
        self._position = position
        self._pool: Pool | None = None
        self._pieces: Iterator[Piece] | None = iter(())
        if loader._joiner is None:
            self._pieces = self._start()
        elif loader._joiner.is_reader:
            try:
                self._pieces = self._start()
            except Exception as error:  # All ranks raise it, in the place of the first batch.
                self._pieces = _raising(error)

    def _start(self) -> Iterator[Piece]:
        loader, start = self._loader, dataclasses.replace(self._position)
        reader, source = loader._new_reader(), loader._index_source()
        tasks: Iterator[Task]
        if source is None:
            tasks = (Task(start.seed, number) for number in itertools.count())
        else:
            generators = Generators(loader._generators(), loader._joiner is not None)
            tasks = _after(start, _tasks(source, reader, generators, start.seed))
        # Ranks that take turns each read their batch of a round at the same time.
        share = reader.share
        has_rounds = share is not None and share.takes_turns and source is not None
        rounds = _in_rounds(tasks, len(share.readers) if share and has_rounds else 1)
        pieces: Iterator[Piece]
        if loader.num_workers:
            self._pool = loader._pool_for(reader, start.seed)
            pieces = self._pool.read(rounds, loader.prefetch_factor or 1, loader.timeout)
        else:
            pieces = _read_here(reader, rounds)
        # A stream can only be read again up to the position.
        return itertools.islice(pieces, start.batches if source is None else 0, None)

    def __iter__(self) -> Pass:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._pieces is None:
            raise StopIteration
        joiner = self._joiner
        try:
            if joiner:
                piece = joiner.join_next(self._pieces, self._reread)
            else:
                piece = next(self._pieces, None)
        except BaseException:
            self._close()
            raise
        if piece is None:
            self._close()
            self._loader._finish(self._position)
            raise StopIteration
        if piece.order is None:  # It is the pass that has failed, not one batch.
            self._close()
        else:
            self._position.batches += 1
            self._position.order = piece.order
        if isinstance(piece.failure, ErrorRecord):
            raise piece.failure.error()
        if isinstance(piece.failure, StopIteration):
            raise RuntimeError("DataLoader: the dataset raised StopIteration") from piece.failure
        if piece.failure is not None:
            raise piece.failure
        return piece.value

    def _reread(self, request: Rereading) -> set[str]:
        if self._pool is not None:
            return self._pool.reread(request, self._loader.timeout)
        return self._loader._new_reader().reread(request)

    def _close(self) -> None:
        self._pieces = None
        if self._pool is not None and not self._loader.persistent_workers:
            self._pool.close()
