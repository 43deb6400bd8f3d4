"""A 16-bit sum over a split axis rounds once, and overflows no sooner than in one process."""

import contextlib
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import plait as flow
from checkpoint.states import shared_folder
from plait import nn
from plait.nn import functional as F
from plait.sbp import broadcast, partial_sum, split
from support import graph_training as training
from support.graph_sweep import copied
from support.on_ranks import as_test, scenario
from support.op_cases import _split

HALVES = flow.float16, flow.bfloat16
# The sum of either half of a row overflows float16, and has more digits than bfloat16 keeps.
ROWS = np.array([[240.0, 250, 1, -250, -240, 2], [250, 1, 250, -240, -248, -3]])

STAY_PARTIAL = _split("""
    a @ b.T; F.linear(a, b, b[:, 0]); a[None] @ b.T[None].expand(2, 6, 2); (a @ b.T).T[1:]
    flow.einsum('ik,jk->ij', a, b); (a @ b.T).reshape(4).clone(); -(a @ b.T) * 2
    a @ b.T + b @ a.T; flow.cat([a @ b.T, b @ a.T]); (a @ b.T).sum(0); (a @ b.T).mul_(2)
    F.conv1d(a[..., None], b[..., None]); (a @ b.T).flip(0).cumsum(1)
    """)
ARE_REDUCED = _split("""
    (a @ b.T).abs(); (a @ b.T).float(); (a @ b.T) @ (a @ b.T > 0).to(a.dtype); (a * b).sum(1)
    (a @ b.T).add_(b[:, :2]); (a @ b.T).to_global(sbp=split(0)); b[:, :2].clone().copy_(a @ b.T)
    """)


def pair():
    """Two of the four ranks, so that the others follow from outside."""
    return flow.placement("cpu", [0, 1])


def placed(array, dtype, sbp=broadcast, placement=None):
    return flow.tensor(array, dtype=dtype, placement=placement or pair(), sbp=sbp)


def operands(dtype, sbp, placement=None):
    return [placed(each, dtype, sbp, placement) for each in (ROWS, np.full((2, 6), 256.0))]


def product(dtype=flow.float16):
    a, b = operands(dtype, split(1))
    return a @ b.T


PRODUCT = [[768, 768], [2560, 2560]]


def traced(function):
    """The same function as a graph that has been saved and loaded."""

    def call(*inputs):
        graph, loaded = nn.Graph.trace(function), nn.Graph()
        graph.enable_save_runtime_state_dict()
        first = graph(*inputs)
        loaded.load_runtime_state_dict(copied(graph.runtime_state_dict()))
        second = loaded(*inputs)
        assert_array_equal(first.numpy(), second.numpy())
        return second

    return call


def check_expressions(sbp, placement=None):
    for dtype in HALVES:
        for expression in STAY_PARTIAL + ARE_REDUCED:
            function = eval(f"lambda a, b: {expression}")
            if placement is not None and "to_global" in expression:
                continue
            whole = [broadcast] * len(sbp)
            expected = function(*operands(dtype, whole, placement))
            assert np.isfinite(expected.numpy()).all(), expression
            for run in function, traced(function):
                result = run(*operands(dtype, sbp, placement))
                assert result.dtype is expected.dtype, expression
                assert partial_sum in result.sbp or expression in ARE_REDUCED, expression
                assert_array_equal(result.numpy(), expected.numpy(), expression)


@scenario(4)
def products_and_sums_on_a_line():
    check_expressions([split(1)])


@scenario(4)
def products_and_sums_on_a_mesh_and_on_some_ranks():
    mesh = flow.placement("cpu", [[0, 1], [2, 3]])
    check_expressions([split(1), split(1)], mesh)
    check_expressions([split(1)], flow.placement("cpu", [3, 1, 2]))
    a, b = operands(flow.float16, [split(1), split(1)], mesh)
    assert (a @ b.T).to_global(sbp=[broadcast, partial_sum]).tolist() == PRODUCT
    for sbp in broadcast, partial_sum:
        assert (a @ b.T).to_global(flow.placement("cpu", [2, 0]), sbp).tolist() == PRODUCT


# Each gives rows of 2 values for the 6 rows of x, and all of its weight has a gradient.
LAYERS = {
    "scale": lambda x, w: x * w[0],
    "shift": lambda x, w: x + w[0],
    "linear": lambda x, w: F.linear(x, w, w[0]),
    "convolution": lambda x, w: F.conv1d(x[..., None], w[..., None], w[0])[..., 0],
    "embedding": lambda x, w: F.embedding(x[:, 0].long(), w),
    "layer norm": lambda x, w: F.layer_norm(x.cumsum(1), 2, w[0], w[1], 0),
}


def gradient(layer, dtype, sbp, is_graph):
    weight = nn.Parameter(placed(np.eye(2), dtype))
    x, dy = placed(np.ones((6, 2)), dtype, sbp), placed(ROWS.T * 256, dtype, sbp)

    def build(x, dy):
        layer(x, weight).backward(dy)

    if not is_graph:
        build(x, dy)
        return weight.grad.numpy()
    graph = nn.Graph.trace(build)
    graph.add_optimizer(flow.optim.SGD([weight], lr=1))
    graph(x, dy)
    return weight.numpy()


@scenario(4)
def gradients_over_a_split_batch():
    for name, layer in LAYERS.items():
        for dtype in HALVES:
            for is_graph in False, True:
                exact = gradient(layer, flow.float64, broadcast, is_graph)
                expected = flow.tensor(exact).to(dtype).numpy()
                assert np.isfinite(expected).all(), name
                assert_array_equal(gradient(layer, dtype, split(0), is_graph), expected, name)


@scenario(4)
def micro_batches_add_up_gradients_in_float32():
    def local(array, dtype, sbp=None):
        return flow.tensor(array, dtype=dtype)

    def trained(layer, dtype, make, micro_batches, zero=0):
        weight = nn.Parameter(make(np.eye(2), dtype))
        graph = nn.Graph.trace(lambda x, dy: (layer(x, weight).double() * dy).sum().backward())
        graph.add_optimizer(flow.optim.SGD([weight], lr=1))
        graph.config.set_gradient_accumulation_steps(micro_batches)
        if zero:
            graph.config.enable_zero(stage=zero, shard_min_size=1)
        graph(*(make(each, dtype, split(0)) for each in (np.ones((6, 2)), ROWS.T * 256)))
        return weight.numpy()

    for name, layer in LAYERS.items():
        for dtype in HALVES:
            expected = flow.tensor(trained(layer, flow.float64, local, 1)).to(dtype).numpy()
            for how in (local, 2), (local, 6), (placed, 3), *((placed, 2, z) for z in (1, 2, 3)):
                assert_array_equal(trained(layer, dtype, *how), expected, f"{name} {dtype} {how}")


def reductions(trace):
    """The bytes of each all-reduce, as rank 0 saw them."""
    sizes = [each.nbytes for each in trace.events if each.kind == "all_reduce"]
    local = flow.tensor(sizes, dtype=flow.int64)
    return local.to_global(flow.placement("cpu", [0]), broadcast).tolist()


@scenario(4)
def gradients_wait_and_travel_together():
    weights = [nn.Parameter(placed(np.zeros((2, 2)), flow.float16)) for _ in range(3)]
    x, dy = (placed(each, flow.float16, split(0)) for each in (np.ones((6, 2)), ROWS.T * 256))
    with flow.comm.trace() as trace:
        for weight in weights * 2:
            (x @ weight).backward(dy)
        assert not trace.events
        flow.optim.SGD(weights, lr=1).step()
    assert reductions(trace) == [3 * 4 * 4]
    assert weights[0].tolist() == [[-2 * 768, -2 * 2560]] * 2


@scenario(4)
def a_float32_weight_gets_the_unrounded_sum_in_one_reduction():
    for dtype in HALVES:
        weight = nn.Parameter(placed(np.eye(2), flow.float32))
        x = placed(np.ones((6, 2)), flow.float32, split(0))
        dy = ROWS.T * 256
        dy[2] = 1 / 64
        with flow.comm.trace() as trace:
            with flow.autocast("cpu", dtype):
                y = x @ weight + x @ weight.T
            y.backward(placed(dy, dtype, split(0)))
            got = weight.grad
        assert reductions(trace) == [4 * 4]
        # The parts have 22 bits.
        assert_array_equal(got.numpy(), dy.sum(0) + dy.sum(0)[:, None])


# Each takes a float32 weight under autocast.
MIXED = {
    **{name: LAYERS[name] for name in ("linear", "convolution")},
    "matmul": lambda x, w: x @ w + x @ w.T,
    "batched": lambda x, w: (x[:, None] @ w[None])[:, 0],
    "einsum": lambda x, w: flow.einsum("ik,jk->ij", x, w),
    "own cast": lambda x, w: x @ flow.cat([-w.half().T[1:], w.half()[:1]]),
    "own cast of a table": lambda x, w: F.embedding(x[:, 0].long(), w.half()),
    "own cast of a bias": lambda x, w: x.half() + w.half()[0],
}


@scenario(4)
def a_float32_weight_has_one_gradient_on_every_layout():
    dy = np.abs(ROWS.T) * 128  # Its sums overflow float16, and have more than its 11 bits.
    dy[2] = 1 / 4

    def gradient(layer, make, micro_batches):
        weight = nn.Parameter(make(np.zeros((2, 2)), flow.float32, broadcast))
        optimizer = flow.optim.SGD([weight], lr=1)

        def step(x, dy):
            with flow.autocast("cpu", flow.float16):
                loss = (layer(x, weight) * dy).sum()
            loss.backward()
            optimizer.step()

        if micro_batches:
            step = nn.Graph.trace(step)
            step.config.set_gradient_accumulation_steps(micro_batches)
        step(*(make(each, flow.float32, split(0)) for each in (np.ones((6, 2)), dy)))
        return -weight.numpy()

    def local(array, dtype, sbp):
        return flow.tensor(array, dtype=dtype)

    for name, layer in MIXED.items():
        expected = gradient(layer, placed, 0)
        assert np.isfinite(expected).all() and np.abs(expected).max() > 65504, name
        for make, micro_batches in (local, 0), (local, 1), (local, 3), (placed, 1), (placed, 3):
            assert_array_equal(gradient(layer, make, micro_batches), expected, name)
    assert_array_equal(gradient(lambda x, w: x @ w, local, 0), [dy.sum(0)] * 2)


@scenario(4)
def a_gradient_that_one_process_rounds_is_rounded_on_every_layout():
    def gradient(sbp):
        weight = nn.Parameter(placed(np.ones((2, 2)), flow.float32))
        x, dy = (placed(each, flow.bfloat16, sbp) for each in (np.ones((6, 2)), abs(ROWS.T)))
        narrow = weight.bfloat16()
        (x @ (narrow * narrow) + x @ narrow).backward(dy)
        return weight.grad.tolist()

    # The columns of dy add up to 983 and 992, and bfloat16 rounds the first to 984.
    assert gradient(split(0)) == gradient(broadcast) == [[2 * 984 + 983, 3 * 992]] * 2


@scenario(4)
def the_gradient_of_a_cast_has_its_dtype_where_the_program_sees_it():
    weight, x = nn.Parameter(flow.ones(2, 2)), flow.ones(3, 2).half()
    narrow, seen = weight.half(), []
    (grad,) = flow.autograd.grad((x @ narrow).sum(), narrow)
    narrow.register_hook(lambda grad: seen.append(grad.dtype))
    (x @ narrow).sum().backward()
    assert [grad.dtype, *seen] == [flow.float16] * 2 and weight.grad.tolist() == [[3, 3]] * 2


@scenario(4)
def second_derivatives_pass_through_a_float32_gradient():
    weight, x = nn.Parameter(flow.ones(2, 2)), flow.ones(3, 2, requires_grad=True)
    with flow.autocast("cpu"):
        loss = F.linear(x, weight, weight[0]).square().sum()
    (grad,) = flow.autograd.grad(loss, weight, create_graph=True)
    exact = F.linear(x, weight, weight[0]).square().sum()
    (exact_grad,) = flow.autograd.grad(exact, weight, create_graph=True)
    for each in weight, x:
        got, wanted = (flow.autograd.grad(g.sum(), each, None, True)[0] for g in (grad, exact_grad))
        assert got.tolist() == wanted.tolist()


@scenario(4)
def parts_that_the_user_gave_are_added_in_float32():
    rank = flow.env.get_rank()
    for dtype, parts in (flow.float16, [6e4, 6e4, -6e4, -5e4]), (flow.bfloat16, [256, 1, 1, 0]):
        local = flow.full((2,), parts[rank], dtype=dtype)
        total = local.to_global(flow.placement.all("cpu"), partial_sum)
        expected = flow.tensor(parts, dtype=dtype).sum().item()
        assert total.tolist() == [expected] * 2
        assert total.sum().item() == 2 * expected
        assert total.to_local().data_ptr() == local.data_ptr()


@scenario(4)
def a_tensor_with_16_bit_parts_takes_the_sum():
    total = flow.zeros(2, 2, dtype=flow.float16, placement=pair(), sbp=partial_sum)
    total += product()
    assert (total.sbp, total.tolist()) == ((partial_sum,), PRODUCT)


@scenario(4)
def the_local_part_is_a_rounded_copy():
    a, b = (placed(each, flow.float16, split(1)) for each in ([[1.0, 2]], [[3.0, 4]]))
    total = a.requires_grad_() @ b.T
    local = total.to_local()
    assert (local.dtype, local.sum().item()) == (flow.float16, [3, 8, 0, 0][flow.env.get_rank()])
    assert local.to_global(pair(), partial_sum).item() == 11
    with pytest.raises(RuntimeError, match=r"rounded copy.*to_local\(copy=True\)"):
        local.detach().zero_()
    total.to_local(copy=True).mul_(2).sum().backward()
    assert a.grad.tolist() == [[6, 8]]


@scenario(4)
def writes_through_views_reach_the_sum():
    total = product()
    total[0] = 5
    total.T[1].mul_(2)
    assert total.tolist() == [[5, 10], [2560, 5120]]
    assert total.fill_(3).tolist() == [[3, 3]] * 2


@scenario(4)
def a_custom_op_gets_the_sum():
    double = flow.custom_op("m n -> m n")(lambda x: x * 2)
    assert (double(product()) / 2).tolist() == PRODUCT


@scenario(4)
def a_graph_takes_parts_of_either_width():
    narrow = placed(PRODUCT, flow.float16, partial_sum)
    graph = nn.Graph.trace(lambda x: x.mul_(2) / 2)
    for x in narrow, product():
        assert graph(x).tolist() == PRODUCT
        assert (x / 2).tolist() == PRODUCT
    kept = product()
    assert traced(lambda x: x - kept)(product() * 2).tolist() == PRODUCT


@scenario(4)
def the_sum_is_what_is_stored():
    assert pickle.loads(pickle.dumps(product())).tolist() == PRODUCT
    with shared_folder() as folder:
        flow.checkpoint.save(folder, {"total": product()})
        target = product() * 0
        flow.checkpoint.load(folder, {"total": target})
    assert target.tolist() == PRODUCT


@contextlib.contextmanager
def in_16_bits():
    flow.comm.set_reduce_in_16_bits(True)
    try:
        yield
    finally:
        flow.comm.set_reduce_in_16_bits(False)


@scenario(4)
def the_option_halves_the_bytes():
    def moved(function):
        x = placed(np.ones((2, 6)), flow.float16, split(1))
        with flow.comm.trace() as trace:
            result = function(x)
        assert result.tolist() == [[6, 6]] * 2
        return reductions(trace)

    def build(x):
        return (x @ x.T).relu()

    assert not flow.comm.reduces_in_16_bits()
    assert moved(build) == moved(nn.Graph.trace(build)) == [4 * 4]
    earlier = product()
    with in_16_bits():
        assert flow.comm.reduces_in_16_bits()
        assert moved(build) == moved(nn.Graph.trace(build)) == [4 * 2]
        assert (-earlier).neg().tolist() == PRODUCT
    assert moved(build) == [4 * 4]


@scenario(4)
def the_option_halves_the_bytes_of_data_parallel_training():
    def moved():
        model = nn.parallel.DistributedDataParallel(nn.Linear(100, 1, bias=False).half())
        with flow.comm.trace() as trace:
            model(flow.full((100,), flow.env.get_rank() * 2.0).half()).backward()
        assert model.weight.grad.tolist() == [[3] * 100]
        return sum(reductions(trace))

    in_float32 = moved()
    with in_16_bits():
        assert in_float32 - moved() == 100 * 2


@scenario(4)
def a_saved_plan_keeps_its_16_bit_parts():
    graph, loaded = nn.Graph.trace(lambda x, more: (x @ x.T + more).relu()), nn.Graph()
    graph.enable_save_runtime_state_dict()
    x = placed(np.ones((2, 6)), flow.float16, split(1))
    with in_16_bits():
        graph(x, x @ x.T)
    loaded.load_runtime_state_dict(copied(graph.runtime_state_dict()))
    with flow.comm.trace() as trace:
        result = loaded(x, x @ x.T)
    assert (result.tolist(), reductions(trace)) == ([[12, 12]] * 2, [4 * 2])


@scenario(4)
def a_bfloat16_model_trains_with_the_options_of_a_graph():
    def losses(*options):
        graph, layout = training.configured(options)
        graph.model.to(flow.bfloat16)
        flow.manual_seed(1)
        return [graph(flow.tensor(x, **layout)).float().mean().item() for x in training.batches(3)]

    for options in ("dp", "tp", "checkpoint"), ("pp", "zero2"), ("tp", "zero3"):
        assert_allclose(losses("accumulate", *options), losses("accumulate"), 0.01)


test_scenario = as_test(__file__)
