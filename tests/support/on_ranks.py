"""Runs the functions of a test module on every rank of one job, which is quicker than a job each.

A module marks them with `@scenario(ranks)`, and ends with `test_scenario = as_test(__file__)`.
"""

import importlib.util
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

TESTS = Path(__file__).parent.parent
_SCENARIOS = defaultdict(dict)


def scenario(ranks):
    def register(function):
        _SCENARIOS[function.__code__.co_filename][function.__name__] = ranks, function
        return function

    return register


def scenarios_of(path):
    """The names of the scenarios of a module that has been loaded."""
    return list(_SCENARIOS[path])


def _job(path, ranks, names, env):
    command = [sys.executable, "-m", "plait.distributed.launch", "-n", str(ranks)]
    return subprocess.run(
        [*command, "-m", "support.on_ranks", path, *names],
        cwd=TESTS,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )


def as_test(path, env=None):
    """A test for each scenario. If their shared job fails, the blameless run again alone."""
    scenarios = _SCENARIOS[path]
    shared = {}

    @pytest.mark.xdist_group(Path(path).stem)
    @pytest.mark.parametrize("name", scenarios)
    def test(name):
        ranks = scenarios[name][0]
        if ranks not in shared:
            names = [n for n, (r, _) in scenarios.items() if r == ranks]
            shared[ranks] = _job(path, ranks, names, env)
        job = shared[ranks]
        if job.returncode != 0 and name != _last_started(job.stdout):
            job = _job(path, ranks, [name], env)
        assert job.returncode == 0, job.stdout + job.stderr
        assert job.stdout.count(f"passed {name}\n") == ranks

    return test


def _last_started(output):
    started = [line.split()[1] for line in output.splitlines() if line.startswith("started ")]
    return started[-1] if started else None


def _main(path, *names):
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for name in names:
        print("started", name)
        getattr(module, name)()
        print("passed", name)


if __name__ == "__main__":
    _main(*sys.argv[1:])
