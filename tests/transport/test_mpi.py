"""PLAIT_TRANSPORT=mpi from Python. The C++ tests of the transports also run under mpirun."""

import shutil
import sys
from pathlib import Path

from plait import _C
from support.jobs import PLAIT, PRELUDE

MPI = {"PLAIT_TRANSPORT": "mpi"}
SUM = """
total = flow.full((1 << 20,), rank + 1.0).to_global(everyone, P).to_global(sbp=B).to_local()
assert total.min().item() == total.max().item() == 3
assert "memfd:plait" not in open("/proc/self/maps").read()
"""


def mpirun(jobs):
    flags = "--allow-run-as-root --oversubscribe --mca btl self,vader --mca oob_tcp_if_include lo"
    program = shutil.which("mpirun.openmpi") or "mpirun"
    return jobs.start(program, *flags.split(), "-n", 2, sys.executable, "train.py", env=MPI)


def test_it_shares_mpi_with_mpi4py_whichever_starts_it(jobs):
    # A receive that takes any message must not see plait's.
    source = f"""
from mpi4py import MPI
anything = MPI.COMM_WORLD.irecv()
{SUM}
MPI.COMM_WORLD.send(10 + rank, 1 - rank)
sys.stdout.write(f"{{rank}} {{anything.wait()}}\\n")
"""
    for first in "", "from mpi4py import MPI\n":
        jobs.write(source, first + PRELUDE)
        job = mpirun(jobs)
        assert job.status == 0, job.err
        assert sorted(job.out.splitlines()) == ["0 11", "1 10"]


def test_a_rank_that_raises_ends_the_job_with_a_report(jobs):
    jobs.write(f"{SUM}\nif rank == 1:\n    raise KeyError('lost')\n{SUM}")
    job = mpirun(jobs)
    assert job.status != 0
    assert "plait: rank 1 raised KeyError: 'lost'" in job.err


def test_a_job_that_mpi_did_not_start_is_refused(jobs):
    jobs.write(SUM)
    job = jobs.start(PLAIT, "launch", "-n", 2, "train.py", env=MPI)
    assert job.status != 0
    assert "MPI did not start this rank; start every rank with mpirun or srun" in job.err


def test_a_missing_plug_in_is_named(jobs):
    for library in Path(_C.__file__), Path(_C.__file__).with_name("libplait.so"):
        shutil.copy(library, jobs.folder)
    env = MPI | {"WORLD_SIZE": "2", "RANK": "1"}
    job = jobs.start(sys.executable, "-c", "import _C; _C.rank()", env=env)
    assert job.status != 0
    assert "the plug-in cannot be loaded (libplait_mpi.so" in job.err
