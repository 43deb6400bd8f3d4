import pytest

from support.jobs import Jobs


@pytest.fixture
def jobs(tmp_path):
    """The launcher chooses their threads."""
    with Jobs(tmp_path) as started:
        yield started
