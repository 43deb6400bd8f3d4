"""flow.autocast: the dtypes that ops give, the scope, and gradients."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import plait as flow
from plait import nn
from plait.nn import functional as F
from plait.sbp import broadcast, split
from support.on_ranks import as_test, scenario
from support.op_cases import _split

HALVES = [flow.float16, flow.bfloat16]
IN_16_BITS = _split("""
    x @ x; h @ x; other @ x; x[None] @ x[None]; F.linear(x, x, x[0]); F.linear(x, x, x[:, :1])
    flow.addmm(x, x, x); flow.baddbmm(x[None], x[None], x[None]); flow.einsum('ij,jk', x, h)
    F.conv2d(x[None, None], x[None, None], x[0, :1]); F.conv1d(x[None], x[None])
    F.scaled_dot_product_attention(x, x, h); F.scaled_dot_product_attention(x, h, x, x > 0)
    h.relu(); F.gelu(h); F.mish(h); h + h; h * 2; h.amax(); h.T; F.dropout(h); x.to(h.dtype)
    F.batch_norm(h, None, None, x[0], x[1], True); h.sum(dtype=h.dtype); h.mean(dtype=h.dtype)
    x.softmax(0, dtype=h.dtype); h.cumsum(0, dtype=h.dtype); h.clone().exp_(); h.clone().add_(x)
    """)
IN_FLOAT32 = _split("""
    h.sum(); h.mean(); h.prod(0); h.cumsum(0); h.var(); h.std(); h.norm(); h.logsumexp(0)
    h.softmax(0); h.log_softmax(1); h.exp(); h.abs().log(); h ** 2; h.abs() ** 0.3; F.softplus(h)
    F.layer_norm(h, [4]); F.layer_norm(h, [4], x[0], x[1]); F.layer_norm(h, [4], h[0], h[1])
    F.rms_norm(h, [4]); F.group_norm(h, 2); F.normalize(h); F.cosine_similarity(h, h.T)
    F.mse_loss(h, h.T); F.cross_entropy(h, labels); F.cross_entropy(h, labels, x[0].abs())
    F.nll_loss(h, labels); F.binary_cross_entropy_with_logits(h, h.abs()); h.float()
    h + x; flow.cat([h, x]); h.index_add(0, labels, x); x.index_add(0, labels, h); x.relu()
    x.clone().index_add_(0, labels, h); h.lerp(x, 0.5)
    """)


def values(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def evaluate(expression, dtype, other):
    x = flow.tensor(values(4, 4))
    names = {"x": x, "h": x.to(dtype), "other": x.to(other), "labels": flow.tensor([0, 3, 1, 1])}
    flow.manual_seed(0)
    return eval(expression, {"flow": flow, "F": F, **names})


@pytest.mark.parametrize(("dtype", "other"), [HALVES, HALVES[::-1]])
def test_each_op_runs_in_its_precision(dtype, other):
    for expressions, wanted in (IN_16_BITS, dtype), (IN_FLOAT32, flow.float32):
        for expression in expressions:
            exact = evaluate(expression, flow.float32, flow.float32)
            with flow.autocast("cpu", dtype):
                result = evaluate(expression, dtype, other)
            assert result.dtype is wanted, expression
            assert_allclose(result.float().numpy(), exact.numpy(), 0.05, 0.05, err_msg=expression)


@flow.autocast("cpu")
def test_float64_and_integers_are_left_alone():
    for dtype in flow.float64, flow.int64:
        x = flow.full((1, 1), 257, dtype=dtype)
        assert ((x @ x).dtype, (x @ x).item()) == (dtype, 257**2)


@flow.autocast("cpu")
def test_what_is_written_in_place_is_not_rounded():
    x, out = flow.full((1, 1), 257.0), flow.zeros(1, 1)
    assert flow.matmul(x, x, out=out).item() == 257**2
    assert flow.addmm(x, x, x, out=out).item() == 257**2 + 257
    assert x.clone().addmm_(x, x).item() == 257**2 + 257


@flow.autocast("cpu", flow.float16)
def test_float16_does_not_overflow_where_float32_is_promised():
    h = flow.full((2, 2), 300.0).half()
    assert (h**2).mean().item() == 300**2
    assert (h * 200).sum().item() == 4 * 60000
    attended = F.scaled_dot_product_attention(h, h, h, attn_mask=h > 0)
    assert attended.tolist() == h.tolist()


def test_scopes_nest_and_are_undone():
    def state():
        return flow.is_autocast_enabled("cpu"), flow.get_autocast_dtype("cpu"), (x @ x).dtype

    x, scope = flow.ones(2, 2), flow.amp.autocast("cpu", flow.float16)
    with scope:
        with flow.autocast("cpu", enabled=False):
            assert state() == (False, flow.float16, flow.float32)
            with scope, flow.autocast("cpu"):
                assert state() == (True, flow.float16, flow.float16)
        with pytest.raises(KeyError), flow.autocast("cpu", flow.bfloat16, cache_enabled=False):
            raise KeyError
        assert state() == (True, flow.float16, flow.float16)
        with flow.autocast("cpu", flow.float32):
            assert (x @ x).dtype is flow.float32
    with flow.autocast("cuda"):
        assert flow.is_autocast_enabled()
        assert flow.get_autocast_dtype("cuda") is flow.float16
        assert state() == (False, flow.bfloat16, flow.float32)
    assert not flow.is_autocast_enabled()


def test_another_thread_is_not_affected():
    x, seen = flow.ones(2, 2), []
    thread = threading.Thread(target=lambda: seen.append((x @ x).dtype))
    with flow.autocast("cpu"):
        thread.start()
        thread.join()
    assert seen == [flow.float32]


def test_bad_arguments_are_named():
    with pytest.raises(RuntimeError, match=r"device_type is .* not 'tpu'"):
        flow.autocast("tpu")
    with pytest.raises(ValueError, match="device_type is a string"):
        flow.autocast(flow.bfloat16)
    with pytest.raises(ValueError, match=r"float16 or bfloat16, not plait\.int32"):
        flow.autocast("cpu", flow.int32)


def test_a_weight_that_changes_in_the_scope_is_cast_again():
    weight = nn.Parameter(flow.ones(1, 1))
    with flow.autocast("cpu"):
        for step in range(1, 3):
            assert (weight @ weight).item() == step**2
            weight.data.add_(1)


def test_backward_is_the_same_inside_and_outside_the_scope():
    def gradients(is_inside):
        narrow, exact = (flow.tensor(values(4, 4, seed=s)).requires_grad_() for s in (1, 2))
        with flow.autocast("cpu"):
            with flow.autocast("cpu", enabled=False):
                loss = (exact @ exact).sum()
            loss = loss + (narrow @ narrow).tanh().sum()
            if is_inside:
                loss.backward()
        if not is_inside:
            loss.backward()
        return narrow.grad.numpy(), exact.grad.numpy()

    inside, outside = gradients(True), gradients(False)
    assert_array_equal(inside, outside, strict=True)
    exact = values(4, 4, seed=2)
    assert_allclose(inside[1], exact.sum(1) + exact.sum(0)[:, None], atol=1e-5)


def product_function(seen, on_forward=lambda f: f, on_backward=lambda f: f):
    class Product(flow.autograd.Function):
        @staticmethod
        @on_forward
        def forward(ctx, x, weight):
            ctx.save_for_backward(x)
            return x @ weight

        @staticmethod
        @on_backward
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            seen.extend([grad.dtype, (x.T @ x).dtype])
            return None, x.T @ grad

    return Product


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize(
    ("options", "dtypes"),
    [
        (None, [flow.float16, flow.float32]),
        ({}, [flow.float16, flow.float16]),
        ({"cast_inputs": flow.float32}, [flow.float32, flow.float32]),
    ],
)
def test_a_function_may_multiply_a_gradient_by_what_it_saved(options, dtypes, is_inside):
    seen, decorators = [], []
    if options is not None:
        decorators = [
            flow.amp.custom_fwd(device_type="cpu", **options),
            flow.amp.custom_bwd(device_type="cpu"),
        ]
    weight = nn.Parameter(flow.ones(2, 1))
    with flow.autocast("cpu", flow.float16):
        loss = product_function(seen, *decorators).apply(flow.ones(3, 2), weight).sum()
    with flow.autocast("cpu", enabled=is_inside):
        loss.backward()
    assert seen == dtypes
    assert (weight.grad.dtype, weight.grad.tolist()) == (flow.float32, [[3], [3]])


def test_custom_bwd_needs_custom_fwd():
    function = product_function([], on_backward=flow.amp.custom_bwd(device_type="cpu"))
    with pytest.raises(RuntimeError, match="with custom_fwd too"):
        function.apply(flow.ones(1, 1), nn.Parameter(flow.ones(1, 1))).backward()


def test_a_cast_that_the_user_wrote_is_kept_in_a_graph():
    graph = nn.Graph.trace(flow.autocast("cpu", flow.float16)(lambda x: x.half().float()))
    assert graph(flow.tensor([1.0001])).item() == 1


def after_a_step(placement=None, sbp=broadcast, is_graph=False):
    flow.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 3))
    x, labels = flow.tensor(values(5, 6)), flow.tensor([0, 2, 1, 1, 0])
    if placement is not None:
        flow.shard(model, placement)
        x, labels = (each.to_global(placement, broadcast) for each in (x, labels))
        x = x.to_global(sbp=sbp)
    optimizer = flow.optim.SGD(model.parameters(), lr=1)

    def build(x, labels):
        with flow.autocast("cpu"):
            logits = model(x)
            loss = F.cross_entropy(logits, labels)
        assert (logits.dtype, loss.dtype) == (flow.bfloat16, flow.float32)
        loss.backward()
        return loss

    if is_graph:
        build = nn.Graph.trace(build)
        build.model = model
        build.add_optimizer(optimizer)
    loss = build(x, labels)
    if not is_graph:
        optimizer.step()
    return np.concatenate([each.numpy().ravel() for each in (loss, *model.parameters())])


def test_a_graph_gives_the_eager_step():
    assert_array_equal(after_a_step(is_graph=True), after_a_step())


@scenario(2)
def global_tensors_give_the_local_step():
    for sbp in broadcast, split(0), split(1):
        for is_graph in False, True:
            got = after_a_step(flow.placement.all("cpu"), sbp, is_graph)
            assert_allclose(got, after_a_step(), atol=4e-3)


test_scenario = as_test(__file__)
