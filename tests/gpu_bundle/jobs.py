"""The bundle's processes. Each has a deadline, and speaks in lines of `@` and a JSON object."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import shlex
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

MOST_RESTARTS = 12
KEPT_LINES = 25


def say(**message: object) -> None:
    print("@" + json.dumps(message), flush=True)


@dataclass(frozen=True)
class Command:
    name: str
    words: Sequence[str | Path]
    environment: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))


@dataclass
class Outcome:
    name: str
    passed: int = 0
    failures: list[dict[str, str]] = field(default_factory=list)
    not_run: str = ""
    seconds: float = 0.0

    def fail(self, case: str, reason: str) -> None:
        self.failures.append({"case": case, "reason": reason})

    @property
    def status(self) -> str:
        return "FAILED" if self.failures else "not run" if self.not_run else "passed"


class Log:
    """One file for all processes, with the job's name before each line."""

    def __init__(self, path: Path) -> None:
        self._file, self._lock = path.open("w", buffering=1), threading.Lock()

    def write(self, name: str, line: str) -> None:
        with self._lock:
            self._file.write(f"[{name}] {line}\n")


class Process:
    _running: ClassVar[set[int]] = set()

    @classmethod
    def end_all(cls) -> None:
        """Each has a session of its own, which a Ctrl-C at the terminal does not reach."""
        for group in list(cls._running):
            cls._end(group)

    @classmethod
    def _end(cls, group: int) -> None:
        cls._running.discard(group)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)

    def __init__(self, command: Command, log: Log, *more: str) -> None:
        words = [*map(str, command.words), *more]
        log.write(command.name, "$ " + shlex.join(words))
        self._messages: queue.Queue[dict[str, Any] | None] = queue.Queue()
        self._last_lines: deque[str] = deque(maxlen=KEPT_LINES)
        self._is_late = False
        self._process = subprocess.Popen(
            words,
            env=command.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._running.add(self._process.pid)
        threading.Thread(target=self._listen, args=(command.name, log), daemon=True).start()

    def _listen(self, name: str, log: Log) -> None:
        for line in map(str.rstrip, self._process.stdout):
            _, mark, rest = line.partition("@{")
            try:
                self._messages.put(json.loads(mark[1:] + rest))
            except ValueError:
                self._last_lines.append(line)
                log.write(name, line)
        self._messages.put(None)

    def receive(self, deadline: float) -> dict[str, Any] | None:
        """The next message; None once the process has ended or the deadline has passed."""
        try:
            return self._messages.get(timeout=max(deadline - time.monotonic(), 0))
        except queue.Empty:
            self._is_late = True
            return None

    def release(self) -> None:
        """Ends its input, which a benchmark takes as the sign to start its clock."""
        self._process.stdin.close()

    def finish(self) -> str:
        """Ends it with all that it started, and says what went wrong, if anything did."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if self._is_late else 5)
        self._end(self._process.pid)
        status = self._process.wait()
        if status == 0 and not self._is_late:
            return ""
        cause = "ran out of time" if self._is_late else f"ended with status {status}"
        return "\n".join([cause, *list(self._last_lines)])


def run_plainly(command: Command, log: Log, deadline: float) -> tuple[list[dict[str, Any]], str]:
    """Its messages, and what went wrong."""
    try:
        process = Process(command, log)
    except OSError as error:
        return [], str(error)
    messages = list(iter(lambda: process.receive(deadline), None))
    return messages, process.finish()


def run_cases(command: Command, log: Log, deadline: float, patience: float) -> Outcome:
    """Runs a script of cases.py. After a crash, or a case that is silent for `patience` seconds, a
    new process goes on with the next case."""
    outcome, start, started = Outcome(command.name), time.monotonic(), 0
    is_complete = False
    for _ in range(MOST_RESTARTS):
        if time.monotonic() >= deadline:
            break
        process = Process(command, log, "--skip", str(started))
        started_before, current = started, None
        while message := process.receive(min(deadline, time.monotonic() + patience)):
            is_complete |= "done" in message
            if "started" in message:
                started, current = message["index"] + 1, message["started"]
            elif "passed" in message:
                outcome.passed += message["passed"]
                current = None
            elif "failed" in message:
                outcome.fail(message["failed"], message["reason"])
                current = None
        trouble = process.finish()
        if trouble and (current or is_complete or started == started_before):
            outcome.fail(current or ("at exit" if is_complete else "at the start"), trouble)
        if is_complete or started == started_before:
            break
    if not is_complete:
        outcome.fail("the remaining cases", f"were not run, from case {started} on")
    outcome.seconds = time.monotonic() - start
    return outcome
