"""The child processes that read a loader's batches ahead of their use."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from plait import _C
from plait._core.global_mode import global_mode
from plait._job.errors import ErrorRecord
from plait.utils.data import _channel
from plait.utils.data._reading import Piece, Reader, Rereading, Task
from plait.utils.data._seeds import Generators, imported_torch

# A socket holds a few hundred messages. With fewer in flight, no send ever waits.
_MOST_AHEAD = 64
_POLL_SECONDS = 1
_WARNING_SECONDS = 60
_RESTART, _STOP = "restart", "stop"


class WorkerInfo(NamedTuple):
    """Which of a loader's workers this process is, its seed, and its copy of the dataset."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


_this_worker: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """None outside a loader's worker. A stream can use it to give each worker another part."""
    return _this_worker


def _end_with_parent() -> None:
    """The link does not show its end to a busy worker, or while a sibling holds a copy of it."""
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(1)


@global_mode(False)
def _work(
    link: socket.socket, reader: Reader, info: WorkerInfo, init: Callable[[int], object] | None
) -> None:
    global _this_worker
    _this_worker = info
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the rank's to handle.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _C.set_num_threads(1)
    if torch := imported_torch():
        torch.set_num_threads(1)  # Its threads have not survived the fork.
    Generators().seed("worker", info.seed)
    _C.default_generator().manual_seed(info.seed)
    where = f"in DataLoader worker {info.id}"
    broken = None
    try:
        if init is not None:
            init(info.id)
    except Exception as error:
        broken = ErrorRecord.with_traceback(error, where)

    with contextlib.suppress(EOFError, ConnectionError):
        while (request := _channel.receive(link)) != _STOP:
            if request == _RESTART:
                reader.restart()
            elif isinstance(request, Rereading):
                _channel.send(link, reader.reread(request))
            elif broken:
                _channel.send(link, [Piece(task.order, failure=broken) for task in request])
            else:
                _send_pieces(link, reader.read_all(request), where)


def _send_pieces(link: socket.socket, pieces: list[Piece], where: str) -> None:
    for place, piece in enumerate(pieces):
        if isinstance(piece.failure, Exception):
            pieces[place] = piece._replace(failure=ErrorRecord.with_traceback(piece.failure, where))
    try:
        _channel.send(link, pieces)
    except Exception as error:  # The batch cannot be pickled, or memory is short.
        failure = ErrorRecord.with_traceback(error, where)
        rest = [
            each if each.value is None else Piece(each.order, failure=failure) for each in pieces
        ]
        _channel.send(link, rest)


class _Worker(NamedTuple):
    id: int
    process: Any
    link: socket.socket

    def __str__(self) -> str:
        return f"DataLoader worker {self.id} (pid {self.process.pid})"

    def tell(self, message: list[Task] | Rereading | str) -> None:
        with contextlib.suppress(ConnectionError):  # The wait for its answer finds out why.
            _channel.send(self.link, message)

    def answer(self, timeout: float) -> Any:
        start, warnings = time.monotonic(), 0
        left = timeout or math.inf
        while not multiprocessing.connection.wait([self.link], min(left, _POLL_SECONDS)):
            waited = time.monotonic() - start
            left = (timeout or math.inf) - waited
            if not self.process.is_alive():  # A child of the worker may hold the link open.
                self._report_death()
            if left <= 0:
                raise RuntimeError(f"{self} timed out: it gave no batch in {timeout} seconds")
            if waited // _WARNING_SECONDS > warnings:
                warnings += 1
                print(f"plait: {self} has given no batch for {waited:.0f} s", file=sys.stderr)
        try:
            return _channel.receive(self.link)
        except (EOFError, ConnectionError):
            self._report_death()

    def _report_death(self) -> NoReturn:
        self.process.join(_POLL_SECONDS)
        status = self.process.exitcode
        how = "closed its link" if status is None else f"exited with status {status}"
        if status is not None and status < 0:
            how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
            how += ", perhaps for lack of memory" * (status == -signal.SIGKILL)
        raise RuntimeError(f"{self} {how}; num_workers=0 reads in the rank itself") from None


def _stop(workers: list[_Worker], awaited: collections.deque[_Worker], owner: int) -> None:
    if os.getpid() != owner:
        return
    for worker in workers:
        if worker in awaited:
            worker.process.kill()
        else:
            worker.tell(_STOP)
    for worker in workers:
        worker.process.join(_POLL_SECONDS)
        worker.process.kill()
        worker.process.join()
        worker.link.close()


class Pool:
    """Workers that take tasks in turn. They end with `close`, with the pool, or with the rank."""

    def __init__(
        self,
        reader: Reader,
        count: int,
        seed: int,
        init: Callable[[int], object] | None,
        context: Any,
    ) -> None:
        self._workers: list[_Worker] = []
        self._awaited: collections.deque[_Worker] = collections.deque()
        # The answers of the first of those, if they had to make way for another.
        self._early: collections.deque[list[Piece]] = collections.deque()
        self._passes = 0
        self.close = weakref.finalize(self, _stop, self._workers, self._awaited, os.getpid())
        for number in range(count):
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            for link in ours, theirs:
                link.setblocking(True)  # whatever the program's default timeout is
            info = WorkerInfo(number, count, seed + number, reader.dataset)
            process = context.Process(target=_work, args=(theirs, reader, info, init), daemon=True)
            with theirs:
                process.start()
            self._workers.append(_Worker(number, process, ours))

    def read(self, tasks: Iterator[list[Task]], ahead: int, timeout: float) -> Iterator[Piece]:
        """Starts a pass, which ends any earlier one. Each worker keeps `ahead` lists in hand."""
        self._passes += 1
        with self._closed_on_error():
            while self._awaited:
                self._next_answer(timeout)
        for worker in self._workers:
            worker.tell(_RESTART)
        for worker in self._workers * min(ahead, _MOST_AHEAD):
            self._assign(worker, tasks)
        return self._pieces(tasks, timeout, self._passes)

    def reread(self, request: Rereading, timeout: float) -> set[str]:
        """In a worker, since the dataset may need `worker_init_fn`, or open files on first use."""
        with self._closed_on_error():
            for worker in list(self._awaited)[len(self._early) :]:
                self._early.append(worker.answer(timeout))
            self._workers[0].tell(request)
            varying: set[str] = self._workers[0].answer(timeout)
        return varying

    def _pieces(self, tasks: Iterator[list[Task]], timeout: float, number: int) -> Iterator[Piece]:
        while number == self._passes:
            if not self._awaited:
                return
            worker = self._awaited[0]
            with self._closed_on_error():
                pieces = self._next_answer(timeout)
            if pieces:  # Otherwise this worker's stream has ended.
                self._assign(worker, tasks)
            while pieces and number == self._passes:
                yield pieces.pop(0)
        raise RuntimeError("DataLoader: a newer iterator has taken over the persistent workers")

    def _assign(self, worker: _Worker, tasks: Iterator[list[Task]]) -> None:
        for task in itertools.islice(tasks, 1):
            worker.tell(task)
            self._awaited.append(worker)

    def _next_answer(self, timeout: float) -> list[Piece]:
        pieces = self._early.popleft() if self._early else self._awaited[0].answer(timeout)
        self._awaited.popleft()
        return pieces

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise
