"""Functions, modules and optimizers give the one-process answer on every layout."""

from pathlib import Path

import pytest

from support.op_cases import FAMILIES

SWEEP = Path(__file__).with_name("layout_sweep.py")
SCENARIOS = Path(__file__).with_name("layout_scenarios.py")


@pytest.mark.parametrize(
    ("ranks", "mesh"),
    # Sizes of 1 to 5 leave uneven and empty parts. The third mesh leaves a rank out.
    [(3, "[0, 1, 2]"), (4, "[[0, 1], [2, 3]]"), (3, "[2, 0]")],
)
def test_every_function_matches_its_local_result(launch, ranks, mesh):
    launch(SWEEP, ranks, mesh, *FAMILIES, "random", "refusals")


def test_modules_optimizers_and_their_traffic(launch):
    launch(SCENARIOS, 4)
