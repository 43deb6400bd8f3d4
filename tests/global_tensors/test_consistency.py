"""The checks that all ranks make together, and that leave the job usable."""

import os
import re

import pytest

import plait as flow
from plait.sbp import broadcast, split
from support.on_ranks import as_test, scenario

rank = flow.env.get_rank()
ALL, PAIR = flow.placement("cpu", [0, 1, 2]), flow.placement("cpu", [0, 1])


def ones(*shape, placement=PAIR, sbp=broadcast, **options):
    return flow.ones(*shape, placement=placement, sbp=sbp, **options)


@scenario(3)
def every_difference_raises_on_every_rank():
    odd = rank == 1
    written = ones(4)
    if odd:
        written[1:].add_(1)
    for tensor, cause in [
        (ones(4, 6) if odd else ones(6, 4), r"rank 1 .* \(4, 6\)"),
        (ones(4, dtype=flow.int32 if odd else flow.float32), "rank 1 .* int32"),
        (ones(4, sbp=split(0) if odd else broadcast), r"rank 1 .* split\(0\)"),
        (ones(4, placement=ALL if odd else PAIR), r"rank 1 .* \[0, 1, 2\]"),
        (ones(4).exp() if odd else ones(4).sin(), "global id"),
        (ones(4) * rank, "scalars"),
        (written, "global id"),
        (flow.ones(4) if odd else ones(4), "local"),
    ]:
        with pytest.raises(flow.ConsistencyError, match=cause):
            tensor.check_meta_consistency()
    assert ones(4).check_meta_consistency() is None


@scenario(3)
def the_error_names_a_file_of_any_name():
    # The long ones are cut short, each at another byte of a character. The last is not UTF-8.
    for name, shown in [
        *((pad + "訓" * 80, pad + "訓" * 70) for pad in ("", "a", "ab")),
        (os.fsdecode(b"caf\xe9.py"), r"caf\udce9.py:1"),
    ]:
        code = compile("x.check_meta_consistency()", name, "exec")
        with pytest.raises(flow.ConsistencyError, match=re.escape(shown)):
            exec(code, {"x": ones(4 + rank)})


@scenario(3)
def a_rank_outside_need_not_know_the_scalars():
    x = ones(2) * (5 if rank < 2 else -1)
    x.check_meta_consistency()
    moved = x.to_global(ALL, split(0))
    moved.check_meta_consistency()
    ids = [None] * 3
    flow.comm.all_gather(ids, flow.tensor([x.global_id(), moved.global_id()]))
    assert ids[0].tolist() == ids[1].tolist() == ids[2].tolist()
    assert (moved + 1).tolist() == [6, 6]


def test_debug_mode_stops_at_the_first_line_where_replicas_part(launch):
    script = """\
        import plait as flow
        x = flow.empty(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.broadcast).fill_(1)
        x.to_local()[0] += flow.env.get_rank()
        y = x * 2
        print("went on")
    """
    assert launch(script).stdout.count("went on") == 2
    job = launch(script, env={"PLAIT_DEBUG": "1"}, check=False)
    assert job.returncode != 0
    assert "went on" not in job.stdout
    assert "broadcast replicas hold different values" in job.stderr
    assert job.stderr.count("rank 1     script.py:4  scale") == 1


def test_debug_mode_raises_no_false_alarm(launch):
    script = """
        import plait as flow
        from support.programs import Program, assert_same_results
        for ranks in ([[0, 1], [2, 3]], [3, 1, 0]):
            for seed in range(15):
                results = Program(seed, flow.placement("cpu", ranks)).run()
                assert_same_results(results, Program(seed).run(), seed)
    """
    assert launch(script, 4, env={"PLAIT_DEBUG": "1"}).stderr == ""


test_scenario = as_test(__file__)
