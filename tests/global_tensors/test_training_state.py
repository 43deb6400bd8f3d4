"""Kept gradients, random draws and recomputation are as in one process, on every layout."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import plait as flow
from plait import comm, nn
from plait.sbp import broadcast, partial_sum, split
from plait.utils.checkpoint import checkpoint
from support.on_ranks import as_test, scenario

rank = flow.env.get_rank()
ALL = flow.placement("cpu", [0, 1, 2, 3])
LEFT, RIGHT = flow.placement("cpu", [0, 1]), flow.placement("cpu", [3, 2])
GRID = flow.placement("cpu", [[0, 1], [2, 3]])
BATCH = np.arange(30, dtype=np.float32).reshape(6, 5) % 7 - 2


def on(placement, sbp):
    return {"placement": placement, "sbp": sbp}


def layouts_of_weight_and_batch():
    for placement in (ALL, RIGHT):
        for sbps in itertools.product([broadcast, split(0), split(1)], [split(0), split(1)]):
            yield [on(placement, sbp) for sbp in sbps]
    yield on(GRID, [broadcast, split(1)]), on(GRID, [split(0), broadcast])


def weight_and_step(weight_layout, batch_layout):
    weight = nn.Parameter(flow.ones(5, 3, **weight_layout))
    x = flow.tensor(BATCH, **batch_layout)
    return weight, lambda: (x @ weight).square().sum().backward()


@scenario(4)
def a_kept_gradient_and_its_views_follow_the_backward_pass():
    def run(keep, weight_layout, batch_layout):
        weight, step = weight_and_step(weight_layout, batch_layout)
        step()
        kept = keep(weight.grad)
        step()
        seen = kept.tolist()
        kept.zero_()
        step()
        kept.clamp_(-50, 50)
        return seen, weight.grad.tolist()

    for keep in (lambda grad: grad, flow.Tensor.detach, lambda grad: grad[1:4, 1]):
        expected = run(keep, {}, {})
        for layouts in layouts_of_weight_and_batch():
            assert run(keep, *layouts) == expected


@scenario(4)
def an_assigned_gradient_may_be_a_piece_of_a_buffer_in_any_layout():
    def run(buffer_layout, weight_layout, batch_layout):
        weight, step = weight_and_step(weight_layout, batch_layout)
        flat, seen = flow.ones(20, **buffer_layout), []
        weight.grad = flat[2:17].view(5, 3)
        weight.register_post_accumulate_grad_hook(lambda _: seen.append(flat.sum().item()))
        optimizer = flow.optim.SGD([weight], lr=1 / 64)
        for _ in range(2):
            step()
            flat.clamp_(-64, 64)
            optimizer.step()
            seen.append(flat.tolist())
            optimizer.zero_grad(set_to_none=False)
            flat.add_(1)
        assert weight.is_local or weight.grad.sbp == weight.sbp
        return seen, weight.tolist()

    expected = run({}, {}, {})
    for layouts, sbp in itertools.product(
        layouts_of_weight_and_batch(), [broadcast, split(0), partial_sum]
    ):
        placement = layouts[0]["placement"]
        assert run(on(placement, [sbp] * placement.ranks.ndim), *layouts) == expected


@scenario(4)
def only_gradients_that_some_rank_keeps_are_reduced_at_each_pass():
    model, x = flow.shard(nn.Linear(2, 2), ALL), flow.ones(8, 2, **on(ALL, split(0)))

    def sizes_of_transfers():
        model.zero_grad(set_to_none=False)
        with comm.trace() as trace:
            for _ in range(3):
                model(x).sum().backward()
            flow.optim.SGD(model.parameters(), lr=0.1).step()
        return [event.nbytes for event in trace.events]

    assert sizes_of_transfers() == sizes_of_transfers() == [24]
    kept = [model.bias.grad.to_local()] if rank == 2 else []
    assert sizes_of_transfers() == [8, 8, 8, 16]
    assert [each.tolist() for each in kept] == [[24, 24]] * (rank == 2)
    kept.append(model.weight.grad)
    assert sizes_of_transfers() == [24] * 3


@scenario(4)
def zeroing_a_kept_gradient_forgets_a_pass_that_failed():
    weight = nn.Parameter(flow.ones(2, **on(ALL, broadcast)))
    weight.grad = kept = flow.zeros_like(weight)
    x = flow.ones(4, 2, requires_grad=True, **on(ALL, split(0))) * 1
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (x * 1 @ weight).sum().backward()
    kept.zero_()
    (x.detach() @ weight).sum().backward()
    assert kept.tolist() == [4, 4]


@scenario(4)
def one_seed_gives_the_draws_of_a_local_run():
    def run(placement, sbp):
        flow.manual_seed(3)
        layout, seen = on(placement, sbp) if placement else {}, []
        for _ in range(2):
            model = nn.Sequential(nn.Linear(6, 6), nn.Dropout())
            if placement:
                flow.shard(model, placement)
            for step in range(3):
                if placement and rank and step == 2:
                    flow.rand(rank)
                x = flow.randn(4, 6, **(layout if step else {}))
                if placement and not step:
                    x = x.to_global(placement, [broadcast] * len(sbp)).to_global(sbp=sbp)
                seen.append(model(x).detach().numpy())
        return seen

    expected = run(None, None)
    for placement, sbp in [(ALL, [split(0)]), (LEFT, [split(1)]), (GRID, [split(0), broadcast])]:
        assert_allclose(run(placement, sbp), expected, atol=1e-5)


@scenario(4)
def ranks_may_draw_local_numbers_alone_and_a_state_repeats_what_follows():
    def draws():
        for _ in range(rank + 1):
            flow.rand(1)
        before = flow.rand(4, **on(ALL, broadcast))
        flow.rand(1), flow.tensor([1.0], **on(ALL, broadcast))
        after = flow.rand(4, **on(ALL, broadcast))
        after.check_meta_consistency()
        return before.tolist() + after.tolist()

    flow.manual_seed(rank)
    for _ in range(2):
        state, first = flow.get_rng_state(), draws()
        flow.set_rng_state(state)
        assert draws() == first and len(set(first)) == 8


@flow.custom_op("m k -> m k")
def wave(x):
    """Ranks outside the placement do not run this, and so save fewer tensors."""
    return x.sin() * x


@scenario(4)
def recomputation_changes_no_gradient_on_any_layout():
    def run(call, placement, rules, sbp):
        flow.manual_seed(0)
        model = nn.Sequential(
            nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 5), nn.LayerNorm(5)
        )
        flow.shard(model, placement, rules)

        def function(x):
            x[1:3] += 1
            hidden = call(model, x.softmax(0))
            return (
                wave(hidden) if placement == ALL else wave(hidden).to_global(RIGHT, split(0)).exp()
            )

        x = flow.tensor(BATCH, requires_grad=True, **on(placement, sbp))
        call(function, x * 1).square().sum().backward()
        tensors = x.grad, *(each.grad for each in model.parameters()), *model.buffers()
        return [each.numpy() for each in tensors]

    for layout in [
        (ALL, {}, split(0)),
        (ALL, {"0.*": split(0), "3.weight": split(1)}, broadcast),
        (ALL, {"*.weight": split(0)}, split(0)),
        (LEFT, {}, split(1)),
        (LEFT, {}, partial_sum),
        (GRID, {"0.*": (broadcast, split(0))}, (split(0), broadcast)),
    ]:
        expected = run(lambda function, x: function(x), *layout)
        for ours, wanted in zip(run(checkpoint, *layout), expected, strict=True):
            assert_array_equal(ours, wanted)


@scenario(4)
def the_second_run_has_the_global_mode_of_the_first():
    x = flow.ones(4, requires_grad=True, **on(ALL, split(0)))
    with flow.utils.global_view.global_mode(True, ALL, broadcast):
        y = checkpoint(lambda x: x * flow.arange(4.0), x)
    y.sum().backward()
    assert x.grad.tolist() == [0, 1, 2, 3]


test_scenario = as_test(__file__)
