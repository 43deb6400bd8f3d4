"""The bundle has one short visit to a GPU, so a crash or a hang may cost only its own case."""

import importlib
import json
import sys
import time
from pathlib import Path

import pytest

# It speaks as cases.py does. Each word says what a case does.
SCRIPT = """
import json, os, sys, time
*plan, _, skip = sys.argv[1:]
def say(**message):
    print("@" + json.dumps(message), flush=True)
for index, what in list(enumerate(plan))[int(skip):]:
    if what == "refuse":
        sys.exit("no GPU")
    say(started=what, index=index)
    if what == "crash":
        print("last words", flush=True)
        os.kill(os.getpid(), 9)
    elif what == "hang":
        time.sleep(600)
    elif what == "differ":
        say(failed=what, reason="1 is not 2")
    else:
        say(passed=2)
say(done=True)
sys.exit("leak" in plan)
"""


@pytest.fixture
def bundle(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    yield [importlib.import_module(name) for name in ("jobs", "report")]
    del sys.modules["jobs"], sys.modules["report"]


@pytest.fixture
def run(bundle, tmp_path):
    jobs = bundle[0]

    def run(*plan, seconds=120, patience=120):
        command = jobs.Command("job", [sys.executable, "-S", "-c", SCRIPT, *plan])
        log = jobs.Log(tmp_path / "log.txt")
        return jobs.run_cases(command, log, time.monotonic() + seconds, patience)

    return run


def reasons(outcome):
    return {failure["case"]: failure["reason"] for failure in outcome.failures}


def test_the_cases_after_a_failure_a_crash_and_a_hang_still_run(run):
    outcome = run("pass", "differ", "crash", "pass", "hang", "pass", patience=3)
    assert outcome.passed == 6
    assert reasons(outcome) == {
        "differ": "1 is not 2",
        "crash": "ended with status -9\nlast words",
        "hang": "ran out of time",
    }


def test_a_job_that_does_not_get_through_has_failed(run):
    assert run("pass").status == "passed"
    assert "no GPU" in reasons(run("refuse", "pass"))["at the start"]
    assert "status 1" in reasons(run("leak"))["at exit"]
    assert "the remaining cases" in reasons(run("hang", "pass", seconds=1))


def test_the_report_judges_targets_only_on_a_gpu(bundle, run, tmp_path):
    jobs, report = bundle
    timings = [
        report.Timing("fast", 1.2, {"plait graph": 10, "torch eager": 15}),
        report.Timing("slow", 2.0, {"plait graph": 10, "torch eager": 15}),
        report.Timing("lost", 2.0, {"torch eager": 15}),
    ]
    outcomes = [run("pass"), jobs.Outcome("sanitizer", not_run="it is missing")]
    report.Report(False, {}, outcomes, timings, is_finished=True).write(tmp_path)
    data = json.loads((tmp_path / "report.json").read_text())
    assert data["verdict"] == "passed, but not all was run"
    assert [timing["speedup"] for timing in data["timings"]] == [1.5, 1.5, None]
    text = (tmp_path / "report.txt").read_text()
    assert (text.count("1.2 met"), text.count("2.0 MISSED")) == (1, 1)
    assert "MISSED" not in str(report.Report(True, {}, outcomes, timings))
