"""Jobs of real processes, for tests that watch them fail, signal them, or start them by hand."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

PLAIT = str(Path(sys.executable).with_name("plait"))
# Only a guard against a hang: no test measures time.
PATIENCE = 90

PRELUDE = """\
import os, signal, sys, time
import plait as flow
rank, world_size = flow.env.get_rank(), flow.env.get_world_size()
everyone = flow.placement.all("cpu")
S, B, P = flow.sbp.split, flow.sbp.broadcast, flow.sbp.partial_sum
def ones(*shape, sbp=S(0), on=everyone, **more):
    return flow.ones(*shape, placement=on, sbp=sbp, **more)
def ranks(*numbers):
    return flow.placement("cpu", list(numbers))
"""


def eventually(condition):
    """The first true result of `condition`."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def state_of(pid):
    """The letter that `ps` shows."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


class Program:
    """A process whose output goes to files, so that it can be read at any time."""

    def __init__(self, command, folder, env, **options):
        self._out, self._err = (folder / f"{uuid.uuid4()}.txt" for _ in range(2))
        with self._out.open("w") as out, self._err.open("w") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            self.process = subprocess.Popen(command, cwd=folder, env=env, **streams | options)

    @property
    def out(self):
        return self._out.read_bytes().decode()

    @property
    def err(self):
        return self._err.read_bytes().decode()

    @property
    def status(self):
        """Waits for the end."""
        return self.process.wait(PATIENCE)

    def await_lines(self, word, count):
        """The rest of each line of stdout that starts with `word`, once there are `count`."""

        def found():
            ended = self.process.poll() is not None
            lines = [line.split()[1:] for line in self.out.splitlines() if line.startswith(word)]
            assert len(lines) >= count or not ended, self.err
            return len(lines) >= count and lines

        return eventually(found)

    def signal(self, number):
        self.process.send_signal(number)


class Jobs:
    """Starts programs in `folder`, and knows every process that comes of them."""

    def __init__(self, folder, **variables):
        self.folder = folder
        self._programs = []
        self._mark = uuid.uuid4().hex
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PLAIT_", "OMP_"))}
        self.env = inherited | variables | {"TEST_JOB_MARK": self._mark}

    def write(self, source, prelude=PRELUDE):
        (self.folder / "train.py").write_text(prelude + textwrap.dedent(source))

    def line(self, comment):
        """The name of the script's line that ends in `# comment`."""
        lines = (self.folder / "train.py").read_text().splitlines()
        [number] = [i + 1 for i, line in enumerate(lines) if line.endswith(f"# {comment}")]
        return f"train.py:{number}"

    def start(self, *command, env=None, **options):
        words = [str(word) for word in command]
        self._programs.append(Program(words, self.folder, self.env | (env or {}), **options))
        return self._programs[-1]

    def launch(self, ranks, source, *flags, prelude=PRELUDE, **options):
        self.write(source, prelude)
        return self.start(PLAIT, "launch", "-n", ranks, *flags, "train.py", **options)

    def by_hand(self, ranks, source, env=None, only=None):
        """One program for each rank, or for those in `only`."""
        self.write(source)
        job = {"WORLD_SIZE": str(ranks), "MASTER_PORT": str(free_port())} | (env or {})
        return [
            self.start(sys.executable, "-u", "train.py", env=job | {"RANK": str(rank)})
            for rank in only or range(ranks)
        ]

    def processes(self):
        found = []
        for environment in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if self._mark.encode() in environment.read_bytes():
                    found.append(int(environment.parent.name))
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for program in self._programs:
            program.process.wait()
