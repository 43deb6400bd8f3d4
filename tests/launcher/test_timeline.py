"""PLAIT_PROFILE writes one timeline of all ranks."""

import json
import os
import subprocess
import sys

from support.jobs import PRELUDE

LINE = PRELUDE.count("\n") + 1
STEPS = """\
x = ones(4, 6) + ones(4, 6)
if rank == 1: time.sleep(0.2)
x.to_global(sbp=B)
graph = flow.nn.Graph.trace(lambda y: y.exp())
graph(x)
"""


def events_in(folder, kind="X"):
    return [each for each in json.loads((folder / "t.json").read_text()) if each["ph"] == kind]


def test_it_has_every_ranks_kernels_transfers_and_waits(launch, tmp_path):
    launch(PRELUDE + STEPS, env={"PLAIT_PROFILE": "t.json"})
    found = {(e["pid"], e["name"], e["args"]["line"]): e for e in events_in(tmp_path)}
    gathers = []
    for rank in range(2):
        assert found[rank, "add", f"script.py:{LINE}"]["cat"] == "kernel"
        assert found[rank, "exp", f"script.py:{LINE + 3}"]["cat"] == "kernel"
        gathers.append(found[rank, "all_gather", f"script.py:{LINE + 2}"])
        assert gathers[-1]["args"]["bytes received"] == 2 * 6 * 4
    # The ranks share one clock, on which a gather cannot end before the other's has begun.
    assert min(each["ts"] + each["dur"] for each in gathers) > max(each["ts"] for each in gathers)
    waits = [found.get((rank, "wait", f"script.py:{LINE + 2}")) for rank in range(2)]
    assert any(waits)
    for wait, gather in zip(waits, gathers, strict=True):
        assert not wait or 0 <= wait["ts"] - gather["ts"] <= gather["dur"] - wait["dur"]


def test_a_failed_job_leaves_one_and_the_next_job_replaces_it(launch, tmp_path):
    script = tmp_path / 'a "quoted\\ name.py'
    script.write_text(PRELUDE + "ones(4).numpy()\nassert rank != 1\nflow.comm.barrier()")
    assert launch(script, 3, env={"PLAIT_PROFILE": "t.json"}, check=False).returncode != 0
    lines = {each["args"]["line"] for each in events_in(tmp_path) if each["pid"] == 1}
    assert f"{script.name}:{LINE}" in lines

    for _ in range(2):
        launch(PRELUDE + "ones(4).numpy()", env={"PLAIT_PROFILE": "t.json"})
        names = sorted(each["args"]["name"] for each in events_in(tmp_path, "M"))
        assert names == ["rank 0 of 2", "rank 1 of 2"]


def test_a_script_that_runs_alone_has_one_or_hears_why_not(tmp_path):
    def run(path):
        command = [sys.executable, "-c", "import os, plait; plait.ones(3).exp(); os.chdir('/')"]
        env = os.environ | {"PLAIT_PROFILE": path}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    assert run("t.json").returncode == 0
    assert "exp" in {each["name"] for each in events_in(tmp_path)}
    refused = run("missing/t.json")
    assert refused.returncode != 0
    assert "missing/t.json, which PLAIT_PROFILE names: No such file" in refused.stderr
    os.mkfifo(tmp_path / "pipe")
    assert "pipe, which PLAIT_PROFILE names: it is not a regular file" in run("pipe").stderr
