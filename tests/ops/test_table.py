import math
import runpy
from pathlib import Path

import pytest

import plait as flow


def test_the_table_in_the_docs_is_that_of_the_registry():
    script = runpy.run_path(Path(__file__).parents[2] / "scripts" / "op_table.py")
    rows = [line.split(" | ") for line in script["page"]().splitlines() if line.startswith("| `")]
    rules = {name: rule for names, rule, *_ in rows for name in names[2:].split()}
    assert rules == {f"`{op.name}`": f"`{op.rule}`" for op in flow._C.all_ops()}


def test_a_primitive_can_be_called_by_name():
    assert flow.ops.exp2(flow.tensor([1, 3])).tolist() == [2, 8]
    assert flow.ops.logsumexp(flow.zeros(4), axes=[-1]).item() == pytest.approx(math.log(4))
    assert not hasattr(flow.ops, "no_such_op")
