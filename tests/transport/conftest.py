import pytest

from support.jobs import Jobs


@pytest.fixture
def jobs(tmp_path):
    """Their token file is the test's own."""
    with Jobs(tmp_path, XDG_CONFIG_HOME=str(tmp_path / "config"), OMP_NUM_THREADS="1") as started:
        yield started
