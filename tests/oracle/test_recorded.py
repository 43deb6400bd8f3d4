"""Every public function against PyTorch's recorded values, dtypes, gradients and errors."""

import builtins
import functools
import math

import numpy as np
import pytest

import plait as flow
from oracle import public_functions, recording
from oracle.recording import GROUPS
from support.observations import TOLERANCES

# The recorded values are rounded, and the last of float64's digits are not among them.
LIMITS = TOLERANCES | {"float64": 1e-10}
RECORD = "run `.peers/bin/python tests/oracle/record.py`"
recorded = functools.cache(lambda: recording.load()["groups"])


def assert_same(ours, theirs, precision):
    if isinstance(theirs, list):
        assert isinstance(ours, list)
        for a, b in zip(ours, theirs, strict=True):
            assert_same(a, b, precision)
    elif not isinstance(theirs, dict):
        assert ours == theirs and type(ours) is type(theirs)
    else:
        assert (ours["dtype"], ours["shape"]) == (theirs["dtype"], theirs["shape"])
        if theirs["dtype"] not in LIMITS:
            assert ours["data"].tolist() == theirs["data"]
            return
        expected = np.array(theirs["data"])
        limit = max(LIMITS[theirs["dtype"]], LIMITS.get(precision, 0))
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        if not np.allclose(ours["data"], expected, 0, limit * scale, equal_nan=True):
            np.testing.assert_allclose(ours["data"], expected, 0, limit * scale)


def check(group, case, dtype, outcome):
    if "raises" in outcome:
        with pytest.raises(getattr(builtins, outcome["raises"])):
            recording.observe(flow, group, case, dtype)
        return
    results = recording.observe(flow, group, case, dtype, **outcome.get("options", {}))
    if not group.is_random:
        # PyTorch's gradient of this one is a float32 constant.
        precision = "float32" if case.startswith("Hardsigmoid") else dtype
        assert_same(recording.plain(flow, results), outcome["results"], precision)
        return
    for ours, theirs in zip(results, outcome["distributions"], strict=True):
        gaps = recording.fractions_up_to(theirs["points"], ours) - theirs["fractions"]
        # Equal distributions exceed this bound once in a million.
        assert np.abs(gaps).max() <= 2.7 * math.sqrt(2 / ours.numel())


@pytest.mark.xdist_group("oracle")
@pytest.mark.parametrize("name", GROUPS)
def test_results_are_pytorchs(name):
    group, failures = GROUPS[name], []
    assert sorted(set(group.cases) ^ set(recorded()[name])) == [], RECORD
    for case, outcomes in recorded()[name].items():
        assert name == "refusals" or any(each and "raises" not in each for each in outcomes), case
        for dtype, outcome in zip(group.dtypes, outcomes, strict=True):
            try:
                if outcome is not None:
                    check(group, case, dtype, outcome)
            except (Exception, pytest.fail.Exception) as error:
                failures.append(f"{case} in {dtype}: {error!r:.600}")
    assert not failures, "\n".join(failures)


def test_every_public_function_has_a_case():
    missing = public_functions.names_without_a_case()
    listed = {*public_functions.NOT_IN_PYTORCH, *public_functions.WITHOUT_A_RESULT}
    assert sorted(missing - listed) == [], f"add cases to support/op_cases.py, and {RECORD}"
    assert sorted(listed - missing) == [], "these need not be listed"
