import pytest

from support.jobs import Jobs


@pytest.fixture
def jobs(tmp_path):
    with Jobs(tmp_path) as started:
        yield started
