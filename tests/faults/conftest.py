import pytest

from support.jobs import Jobs


@pytest.fixture(params=["shm", "tcp"])
def on_each_transport(request, tmp_path):
    with Jobs(tmp_path, PLAIT_TRANSPORT=request.param) as started:
        yield started


@pytest.fixture
def report_of():
    """Waits for a launched job, checks what holds for every failure, and gives the report."""

    def wait(jobs, job, status=1):
        assert job.status == status, job.err
        assert "reached" not in job.out
        assert jobs.processes() == []
        lines = job.err.splitlines()
        assert lines[0].startswith("plait: "), job.err
        assert job.err.count("plait: ") == 1, job.err
        assert job.err.count("Traceback") <= 1, job.err
        assert len(lines) <= 40
        return job.err

    return wait
