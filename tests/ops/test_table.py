import math
import runpy
from pathlib import Path

import pytest

import plait as flow


def test_the_table_in_the_docs_is_that_of_the_registry():
    script = runpy.run_path(Path(__file__).parents[2] / "scripts" / "op_table.py")
    assert script["PAGE"].read_text() == script["updated_page"](), "run `make format`"


def test_a_primitive_can_be_called_by_name():
    assert flow.ops.exp2(flow.tensor([1, 3])).tolist() == [2, 8]
    assert flow.ops.logsumexp(flow.zeros(4), axes=[-1]).item() == pytest.approx(math.log(4))
    assert not hasattr(flow.ops, "no_such_op")
