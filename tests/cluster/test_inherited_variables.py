"""External launchers inside each other, and one hash seed. real/ has the same with real Slurm."""

import os
import pty
import sys

import pytest

from cluster.scripts import CENSUS, census_of, lines_of, node
from support.jobs import PLAIT, free_port

PLACE = "import plait.env as env; print(env.get_rank(), 'of', env.get_world_size())"
# What Slurm 22.05 gives task 0 of `srun -N 2`.
STEP = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NUM_NODES": "2",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
    **dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS"], "0"),
}
ON_ONE_NODE = {"SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_TASKS_PER_NODE": "2"}
OUTER_JOBS = {
    "shell": {"SLURM_PTY_PORT": "4321"},
    "plait launch": {"PLAIT_LAUNCHER_PID": "1", "RANK": "0", "WORLD_SIZE": "1"},
    "srun": {"PLAIT_RANK_OWNER": "rank 0 at port 0 is process 1", "RANK": "0", "WORLD_SIZE": "2"},
    "torchrun": {"TORCHELASTIC_RUN_ID": "a", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "4"},
    "mpirun": {f"OMPI_COMM_WORLD_{name}": "0" for name in ("RANK", "LOCAL_RANK")}
    | {"OMPI_COMM_WORLD_SIZE": "4"},
}
AS_TASK = ["sh", "-c", 'export SLURM_TASK_PID=$$; exec "$@"', "sh"]


def two_tasks(jobs, env):
    """A step's tasks on this machine."""
    step = STEP | ON_ONE_NODE | {"SLURM_GTIDS": "0,1", "SLURM_JOB_ID": str(free_port())} | env
    places = [dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID"], rank) for rank in "01"]
    return [jobs.start(*AS_TASK, sys.executable, "train.py", env=step | each) for each in places]


@pytest.mark.parametrize("outer", OUTER_JOBS)
def test_a_step_is_one_job_whatever_it_was_started_from(jobs, outer):
    jobs.write(CENSUS)
    tasks = two_tasks(jobs, OUTER_JOBS[outer])
    assert lines_of(*tasks) == census_of(2)
    assert [each.err for each in tasks] == ["", ""]


@pytest.mark.parametrize("outer", OUTER_JOBS)
def test_a_batch_script_is_one_process_whatever_submitted_it(jobs, outer):
    (jobs.folder / "slurmstepd: [8.batch]").symlink_to("/bin/sh")
    daemon = ["slurmstepd: [8.batch]", "-c", '"$@"; exit', "sh"]
    env = STEP | OUTER_JOBS[outer] | {"PATH": f"{jobs.folder}:{os.environ['PATH']}"}
    script = jobs.start(*daemon, *AS_TASK, sys.executable, "-c", PLACE, env=env)
    assert lines_of(script) == ["0 of 1"]


def test_a_batch_script_is_known_where_slurms_daemon_is_hidden(jobs):
    (jobs.folder / "slurm_script").write_text(f'{sys.executable} -c "{PLACE}"; exit')
    scripts = [
        jobs.start(*AS_TASK, "sh", "./slurm_script", env=STEP),
        jobs.start(sys.executable, "-c", PLACE, env=STEP | ON_ONE_NODE),
        jobs.start(sys.executable, "-c", PLACE, env=STEP | {"SLURM_JOB_NUM_NODES": "1"}),
    ]
    assert lines_of(*scripts) == ["0 of 1"] * 3


def test_a_command_that_is_typed_into_a_tasks_shell_runs_alone(jobs):
    keyboard, terminal = pty.openpty()
    task = ["setsid", "--ctty", "--wait", *AS_TASK, "sh", "-i"]
    shell = jobs.start(*task, env=STEP | OUTER_JOBS["shell"], stdin=terminal)
    os.write(keyboard, f'{sys.executable} -c "{PLACE}"; exit\n'.encode())
    assert lines_of(shell) == ["0 of 1"]
    os.close(keyboard), os.close(terminal)


def test_mpirun_inside_a_rank_starts_a_job_of_its_own(jobs):
    mpirun = f"mpirun.openmpi --allow-run-as-root --oversubscribe -n 2 {sys.executable} train.py in"
    source = f"""
    if not sys.argv[1:]:
        sys.exit(os.system({mpirun!r}) != 0)
    """
    assert lines_of(jobs.launch(1, source + CENSUS)) == census_of(2)


def test_a_launcher_on_each_task_is_told_that_it_is_a_job_of_its_own(jobs):
    jobs.write(CENSUS)
    env = STEP | ON_ONE_NODE | {"SLURM_GTIDS": "0,1"}
    copy = jobs.start(PLAIT, "launch", "train.py", env=env)
    meant = jobs.start(PLAIT, "launch", "train.py", env=env | {"WORLD_SIZE": "1"})
    assert lines_of(copy, meant) == census_of(1) * 2
    assert "was started 2 times" in copy.err and meant.err == ""


HASHES = """
    import os
    print(os.environ["PYTHONHASHSEED"], hash("a string"))
    raise SystemExit(os.environ["PLAIT_RESTART_COUNT"] == "0" and os.environ["RANK"] == "0")
"""


@pytest.mark.parametrize(
    ("given", "used"), [(["", "random"], "0"), (["", "17"], "17"), (["5", "17"], "5")]
)
def test_the_launchers_give_all_ranks_one_hash_seed_in_every_attempt(jobs, given, used):
    jobs.write(HASHES, prelude="")
    port, flags = free_port(), ["--max_restarts", 1, "train.py"]
    nodes = [jobs.start(*node(i, port, *flags), env={"PYTHONHASHSEED": given[i]}) for i in (0, 1)]
    lines = lines_of(*nodes)
    assert len(lines) >= 3 and len(set(lines)) == 1 and lines[0].split()[0] == used


def test_under_another_launcher_a_sound_script_runs_once_and_hears_nothing_of_seeds(jobs):
    jobs.write("flow.comm.barrier(); print(repr(os.environ['PYTHONHASHSEED']))")
    tasks = two_tasks(jobs, {"PYTHONHASHSEED": ""})
    assert lines_of(*tasks) == ["''"] * 2
    assert [each.err for each in tasks] == ["", ""]


@pytest.mark.parametrize(("seed", "is_mentioned"), [("", True), ("3", False)])
def test_a_disagreement_mentions_hash_seeds_only_if_they_differ(jobs, seed, is_mentioned):
    jobs.write("flow.comm.all_reduce(flow.ones(2 + rank))")
    tasks = two_tasks(jobs, {"PYTHONHASHSEED": seed})
    assert all(each.status != 0 for each in tasks)
    report = "".join(each.err for each in tasks)
    assert "ranks disagree" in report
    assert report.count("set PYTHONHASHSEED=0") == is_mentioned
