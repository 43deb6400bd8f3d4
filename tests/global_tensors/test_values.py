"""Placements, SBPs and the environment of a process that was not launched."""

import copy
import pickle

import numpy as np
import pytest

import plait as flow
from plait.sbp import broadcast, partial_sum, split


def test_a_lone_process_is_a_job_of_one():
    env = flow.env
    place = env.get_rank(), env.get_world_size(), env.get_local_rank(), env.get_node_size()
    assert place == (0, 1, 0, 1)
    assert env.all_device_placement("cpu") == flow.placement("cpu", [0])


def test_a_placement_is_a_value():
    grid = flow.placement(type="cpu", ranks=[[0, 1], [2, 3]])
    assert repr(grid) == 'plait.placement(type="cpu", ranks=[[0, 1], [2, 3]])'
    assert grid.type == "cpu"
    np.testing.assert_array_equal(grid.ranks, np.arange(4).reshape(2, 2), strict=True)
    same = [
        flow.placement("cpu", grid.ranks),
        pickle.loads(pickle.dumps(grid)),
        copy.deepcopy(grid),
    ]
    assert {grid, *same} == {grid}
    line = flow.placement("cpu", range(2))
    others = [flow.placement("cpu", [[0, 1]]), flow.placement("cpu", [1, 0]), None, "cpu"]
    assert all(line != other for other in [*others, flow.placement("cuda", [0, 1])])


@pytest.mark.parametrize(
    "arguments",
    [
        ("tpu", [0]),
        ("cpu", [0.5]),
        ("cpu", ["0"]),
        ("cpu", []),
        ("cpu", 0),
        ("cpu", [0, 0]),
        ("cpu", [-1]),
        ("cpu", {0: range(4)}),
        ("cpu", [2**40]),
        ("cpu", [[0, 1], [2]]),
    ],
)
def test_a_bad_placement_is_refused(arguments):
    with pytest.raises(RuntimeError, match="placement"):
        flow.placement(*arguments)


def test_a_placement_is_checked_when_it_is_first_used():
    with pytest.raises(RuntimeError, match="names rank 1, but the world size is 1"):
        flow.ones(2, placement=flow.placement("cpu", [0, 1]), sbp=broadcast)


@pytest.mark.skipif(flow.cuda.is_available(), reason="there is a GPU")
def test_a_placement_on_gpus_needs_one():
    with pytest.raises(RuntimeError, match="CUDA"):
        flow.ones(2).to_global(flow.placement("cuda", [0]), broadcast)
    with pytest.raises(RuntimeError, match="CUDA"):
        flow.placement.all("cuda")


def test_an_sbp_is_a_value():
    spelled = {split(1): "split(dim=1)", broadcast: "broadcast", partial_sum: "partial_sum"}
    for sbp, name in spelled.items():
        assert isinstance(sbp, flow.sbp.sbp)
        assert repr(sbp) == f"plait.sbp.{name}"
        assert sbp() is sbp
        assert spelled[pickle.loads(pickle.dumps(sbp))] == name
    assert split(0) != split(1)


def test_the_arguments_of_split():
    assert split(2) == split(dim=2)
    for dim in (-1, 6):
        with pytest.raises(RuntimeError, match="from 0 to 5"):
            split(dim)
    for arguments in ({}, {"axis": 0}, {"dim": 0, "axis": 0}):
        with pytest.raises(TypeError):
            split(**arguments)


def test_what_only_a_global_tensor_has():
    local = flow.ones(2)
    for read in (lambda: local.placement, lambda: local.sbp, local.global_id, local.to_local):
        with pytest.raises(RuntimeError, match=r"(?i)local"):
            read()
    with pytest.raises(AssertionError):
        flow.to_local(local)
    with pytest.raises(flow.ConsistencyError, match="local"):
        local.check_meta_consistency()
    whole = local.to_global(flow.placement("cpu", [0]), broadcast)
    assert (whole.is_global, whole.is_local) == (True, False)
    with pytest.raises(RuntimeError, match="input 0 is global but input 1 is local"):
        whole + local


def test_bad_arguments_of_to_global():
    local, here = flow.ones(2), flow.placement("cpu", [0])
    with pytest.raises(ValueError, match="both a placement and an sbp"):
        flow.to_global(local, here)
    with pytest.raises(TypeError, match="sbp must be"):
        local.to_global(here, "broadcast")
    with pytest.raises(RuntimeError, match="no axis 1"):
        local.to_global(here, split(1))
    with pytest.raises(RuntimeError, match="1 axes but 2 SBPs"):
        local.to_global(here, [broadcast, broadcast])
    with pytest.raises(TypeError, match="grad_sbp"):
        local.to_global(here, broadcast, grad_sbp=broadcast)
    assert flow.to_global(local, here, broadcast, grad_sbp=broadcast).is_global
