import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
PRELUDE = "import numpy as np; import plait as flow; from plait import nn; from plait.sbp import *"


@pytest.fixture
def plait(tmp_path):
    """Runs the command in a folder of its own. Unless `check` is false, it must succeed."""

    def run(*arguments, check=True):
        result = subprocess.run(
            [Path(sys.executable).with_name("plait"), *map(str, arguments)],
            env={**os.environ, "PYTHONPATH": str(TESTS)},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def script(tmp_path):
    """Writes job.py, whose first line has the usual imports, and the rest `source`."""

    def write(source):
        (tmp_path / "job.py").write_text(PRELUDE + textwrap.dedent(source))
        return tmp_path / "job.py"

    return write
