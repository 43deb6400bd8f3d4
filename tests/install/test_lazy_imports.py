"""`import plait` leaves its larger parts for their first use. bench/import_time.py times it."""

import subprocess
import sys

import pytest


def run(program):
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_they_are_listed_but_not_imported():
    run("""
import sys, plait
assert not {"plait.nn", "plait.checkpoint", "plait.safetensors", "json"} & set(sys.modules)
assert {"nn", "optim", "checkpoint", "save", "load", "shard", "zeros"} <= set(dir(plait))
assert "Graph" in dir(plait.nn) and "plait.nn.graph" not in sys.modules
assert not hasattr(plait, "no_such_name")
from plait import *
from plait.nn import *
assert Graph is plait.nn.graph.Graph and save is plait.save and zeros is plait.zeros
""")


@pytest.mark.parametrize(
    "name", ["optim.SGD", "nn.Graph", "checkpoint.save", "safetensors.load_file", "load", "shard"]
)
def test_each_can_be_the_first_that_is_used(name):
    run(f"import plait; assert callable(plait.{name})")
