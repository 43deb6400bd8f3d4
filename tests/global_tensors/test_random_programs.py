"""Programs with views and in-place writes give the values and gradients of one rank."""

import plait as flow
from support.on_ranks import as_test, scenario
from support.programs import Program, assert_same_results

PROGRAMS_A_PLACEMENT = 200


def check_programs(ranks, first_seed):
    placement = flow.placement("cpu", ranks)
    for seed in range(first_seed, first_seed + PROGRAMS_A_PLACEMENT):
        assert_same_results(Program(seed, placement).run(), Program(seed).run(), seed)


@scenario(4)
def on_a_line():
    check_programs([0, 1, 2, 3], 0)


@scenario(4)
def on_a_grid():
    check_programs([[0, 1], [2, 3]], 1000)


@scenario(4)
def with_a_rank_left_out():
    check_programs([3, 1, 0], 2000)


test_scenario = as_test(__file__)
