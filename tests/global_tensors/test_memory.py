"""A rank holds its own regions and little else."""

import resource
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import plait as flow
from plait.sbp import broadcast, partial_sum, split
from plait.utils.global_view import global_mode
from support.on_ranks import as_test, scenario

ALL = flow.placement("cpu", [0, 1, 2, 3])
MIB = 2**20


def process_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def peak_of(action):
    flow.memory.reset_peak()
    before = flow.memory.held()
    return action(), flow.memory.peak() - before


@scenario(4)
def a_move_holds_the_target_region_and_a_fixed_staging_area():
    def move(side, source, target):
        x = flow.ones(side, side, placement=ALL, sbp=source)
        return peak_of(lambda: x.to_global(sbp=target))[1]

    moves = [(split(0), split(1), 4), (partial_sum, split(0), 4), (partial_sum, broadcast, 1)]
    move(1024, partial_sum, broadcast)
    for source, target, parts in moves:
        assert move(4096, source, target) == 64 * MIB // parts
    assert process_bytes("RssShmem") < 32 * MIB


@scenario(4)
def a_module_built_in_global_mode_holds_only_its_share_of_the_same_values():
    def build():
        flow.manual_seed(3)
        return flow.nn.Linear(512, 1024)

    with global_mode(True, ALL, split(0)):
        model, peak = peak_of(build)
    assert peak < 0.26 * 4 * 513 * 1024
    for ours, expected in zip(model.parameters(), build().parameters(), strict=True):
        assert_array_equal(ours.numpy(), expected.numpy())


@scenario(4)
def empty_touches_no_page_and_may_be_larger_than_a_rank_can_hold():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (process_bytes("VmSize") + 3072 * MIB, limits[1]))
    resident = process_bytes("VmRSS")
    with pytest.raises(RuntimeError, match="out of memory"):
        flow.empty(1024, MIB, placement=ALL, sbp=broadcast)
    large = flow.empty(1024, MIB, placement=ALL, sbp=split(0))
    assert large.to_local().shape == (256, MIB)
    assert process_bytes("VmRSS") - resident < 8 * MIB
    resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [((2**40, 2**40), "overflows"), ((2**55,), "out of memory"), ((2, -1), "negative")],
)
def test_an_impossible_size_is_refused(shape, cause):
    with pytest.raises(RuntimeError, match=cause):
        flow.zeros(*shape)


def test_backward_frees_what_was_saved():
    x = flow.ones(MIB, requires_grad=True)
    before = flow.memory.held()
    loss = x.exp().tanh().sum()
    assert flow.memory.held() - before >= 8 * MIB
    loss.backward()
    assert flow.memory.held() - before < 4.1 * MIB


test_scenario = as_test(__file__)
