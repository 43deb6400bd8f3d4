"""Wrong values and wrong moves that users of other runtimes have reported."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import plait as flow
from plait.sbp import broadcast, partial_sum, split
from support.on_ranks import as_test, scenario
from support.spread import piece_of, spread

rank = flow.env.get_rank()
ONE, TWO = flow.placement("cpu", [0]), flow.placement("cpu", [0, 1])
OTHER_TWO, FOUR = flow.placement("cpu", [2, 3]), flow.placement("cpu", [0, 1, 2, 3])
GRID = flow.placement("cpu", [[0, 1], [2, 3]])


def from_parts(*parts):
    return flow.tensor(parts[rank % 2]).to_global(TWO, partial_sum)


@scenario(4)
def a_number_is_added_to_a_partial_sum_once():
    total = flow.arange(8, placement=TWO, sbp=split(0)).sum()
    assert total.sbp == (partial_sum,)
    assert (total + 3).item() == (total + flow.tensor(3, placement=TWO, sbp=broadcast)).item() == 31


@scenario(4)
def clamping_a_partial_sum_in_place_clamps_the_sum():
    x = from_parts(4.0, 5.0)
    same, view = x, x.view(1)
    x.clamp_(max=6)
    assert (x.item(), same.item(), view.item(), x.sbp) == (6, 6, 6, (partial_sum,))


@scenario(4)
def norms_and_extremes_of_a_partial_sum():
    x = from_parts([3.0, 0.0], [0.0, 4.0])
    assert (x.norm().item(), x.max().item(), x.min().item()) == (5, 4, 3)


@scenario(4)
def what_is_not_linear_reduces_first():
    assert (from_parts(1.0, 0.0) * float("inf")).item() == float("inf")
    assert from_parts(2049.0, -2048.0).half().item() == 1
    assert from_parts(True, True).sum().item() == 1


@scenario(4)
def a_mean_over_uneven_and_empty_pieces():
    assert spread(np.arange(10.0).reshape(5, 2), FOUR, split(0)).mean().item() == 4.5
    assert spread(np.array([[2.0, 4.0]]), FOUR, split(0)).mean().item() == 3


@scenario(4)
def pieces_of_different_lengths():
    joined = flow.full(((2, 2, 2, 1)[rank], 3), rank).to_global(FOUR, split(0))
    assert joined[:, 0].tolist() == [0, 0, 1, 1, 2, 2, 3]
    with pytest.raises(RuntimeError, match="do not fit"):
        flow.ones((1, 4, 0, 2)[rank], 3).to_global(FOUR, split(0))


@scenario(4)
def a_write_to_a_slice_of_the_split_axis_reaches_the_parent():
    x = flow.ones(6, 4, placement=TWO, sbp=split(0))
    rows, earlier = x[1:4], x[3:5]
    rows.zero_()
    assert (x.sum().item(), earlier.sum().item()) == (12, 4)


@scenario(4)
def nested_splits_tile_the_tensor():
    nested = [split(0), split(0)]
    for rows in (5, 2):
        values = np.arange(rows * 3).reshape(rows, 3)
        for sbps in ([broadcast, split(0)], [split(1), split(0)], [broadcast, broadcast]):
            there = spread(values, GRID, nested).to_global(sbp=sbps)
            assert_array_equal(there.to_local().numpy(), piece_of(values, GRID, sbps, rank))
            back = there.to_global(sbp=nested)
            assert_array_equal(back.to_local().numpy(), piece_of(values, GRID, nested, rank))


@scenario(4)
def the_gradient_of_stack_keeps_its_order():
    leaves = [spread(np.zeros((3, 4)), TWO, split(1), requires_grad=True) for _ in range(2)]
    grad = np.arange(24.0).reshape(2, 3, 4)
    flow.stack(leaves).backward(spread(grad, TWO, broadcast))
    assert_array_equal([leaf.grad.numpy() for leaf in leaves], grad)


@scenario(4)
def one_seed_gives_one_result_on_every_layout():
    def draw(**layout):
        flow.manual_seed(7 + rank * bool(layout))
        noise = flow.randn(6, 10, **layout)
        return noise.numpy(), flow.nn.functional.dropout(noise, 0.5).numpy()

    expected = draw()
    assert len(np.unique(expected[0])) == 60
    assert 15 < np.count_nonzero(expected[1]) < 45
    for placement in (ONE, TWO, FOUR):
        for sbp in (split(0), split(1), broadcast, partial_sum):
            assert_array_equal(draw(placement=placement, sbp=sbp), expected)
    assert_array_equal(draw(placement=GRID, sbp=[split(0), broadcast]), expected)


@scenario(4)
def a_norm_is_clipped_across_stages():
    first, second = spread(np.zeros(1), TWO, broadcast), spread(np.zeros(2), OTHER_TWO, split(0))
    first.grad = spread(np.array([3.0]), TWO, broadcast)
    second.grad = spread(np.array([0.0, 4.0]), OTHER_TWO, split(0))
    assert flow.nn.utils.clip_grad_norm_([first, second], 1).item() == 5
    assert_allclose([*first.grad.tolist(), *second.grad.tolist()], [0.6, 0, 0.8], 1e-6)


def train_tied(embed_on, head_on):
    flow.manual_seed(0)
    model = flow.nn.Sequential(flow.nn.Embedding(8, 4), flow.nn.Linear(4, 8, bias=False))
    model[1].weight = model[0].weight
    optimizer = flow.optim.SGD(model.parameters(), lr=0.5)
    tokens = flow.tensor([1, 5, 2, 7, 5])
    if embed_on:
        model.to_global(embed_on, broadcast)
        tokens = flow.tensor(tokens.numpy(), placement=embed_on, sbp=split(0))
    assert len(list(model.parameters())) == 1

    def to_head(x):
        return x.to_global(head_on) if head_on else x

    for _ in range(3):
        logits = to_head(model[0](tokens)) @ to_head(model[1].weight).T
        optimizer.zero_grad()
        flow.nn.functional.cross_entropy(logits, to_head(tokens.flip(0))).backward()
        optimizer.step()
    return model[0].weight.numpy()


@scenario(4)
def a_tied_weight_gets_both_gradients_and_one_update():
    expected = train_tied(None, None)
    assert_allclose(train_tied(TWO, TWO), expected, atol=1e-6)
    assert_allclose(train_tied(TWO, OTHER_TWO), expected, atol=1e-6)


@scenario(4)
def the_listed_order_of_a_new_placement_counts():
    values = np.arange(12).reshape(2, 6)
    moved = spread(values, GRID, [broadcast, split(1)]).to_global(
        flow.placement("cpu", [[0, 3], [1, 2]])
    )
    assert_array_equal(moved.to_local().numpy(), values[:, :3] if rank < 2 else values[:, 3:])


test_scenario = as_test(__file__)
