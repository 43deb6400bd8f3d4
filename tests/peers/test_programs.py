import torch

from support.programs import Program, assert_same_results


def test_views_and_writes_have_pytorchs_values_and_gradients():
    for seed in range(1000):
        assert_same_results(Program(seed).run(), Program(seed, framework=torch).run(), seed)
