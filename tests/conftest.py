import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support.jobs import Jobs
from support.machines import Machines

TESTS = Path(__file__).parent
HANG_GUARD_SECONDS = 600

# A script's background command ignores Ctrl-C, and the ranks that the tests interrupt would too.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def jobs(tmp_path):
    """Their token file is the test's own."""
    with Jobs(tmp_path, XDG_CONFIG_HOME=str(tmp_path / "config"), OMP_NUM_THREADS="1") as started:
        yield started


@pytest.fixture
def machines(tmp_path):
    with Machines(tmp_path) as made:
        yield made


@pytest.fixture
def launch(tmp_path):
    """Runs a script, given as a path or as source, under the launcher.

    The result is a CompletedProcess with text output. Unless `check` is false, it must succeed.
    The script can import from the tests folder.
    """

    def run(script, ranks=2, *args, env=None, flags=(), check=True, timeout=HANG_GUARD_SECONDS):
        if not isinstance(script, Path):
            source, script = script, tmp_path / "script.py"
            script.write_text(textwrap.dedent(source))
        command = [sys.executable, "-m", "plait.distributed.launch", "-n", str(ranks), *flags]
        result = subprocess.run(
            [*command, str(script), *map(str, args)],
            env={**os.environ, "PYTHONPATH": str(TESTS), **(env or {})},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )
        if check and result.returncode != 0:
            pytest.fail(
                f"exit {result.returncode}\n{result.stdout}\n{result.stderr}", pytrace=False
            )
        return result

    return run
