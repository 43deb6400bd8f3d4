"""The programs in the docs of the first release still run. released/ has them word for word."""

import re
from pathlib import Path

import pytest

# They are not named .py, so that no formatter or renaming changes them.
RELEASED = Path(__file__).with_name("released")
TUTORIAL = RELEASED / "tutorial.txt"
PROGRAMS = sorted(set(RELEASED.glob("*.txt")) - {TUTORIAL})


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_a_released_program_runs(launch, program):
    job = launch(program.read_text(), 2)
    assert job.stdout
    assert not job.stderr


def test_every_layout_of_the_released_tutorial_gives_the_loss_of_one_process(launch):
    job = launch(TUTORIAL.read_text(), 4, flags=["--show_ranks", "0"])
    losses = dict(re.findall(r"^([a-z ]+): (\S+)$", job.stdout, re.MULTILINE))
    expected = float(losses.pop("one process"))
    assert [float(loss) for loss in losses.values()] == pytest.approx([expected] * 4, rel=1e-4)
