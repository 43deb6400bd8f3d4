"""What `build` does beside computing its results either happens as in eager mode, or is refused."""

import copy

import pytest
from numpy.testing import assert_allclose

import plait as flow
from plait import nn
from support.graph_training import Step

ALONE = {"placement": flow.placement("cpu", [0]), "sbp": flow.sbp.broadcast}


class Net(nn.Module):
    """A linear layer, with a buffer and a cache, that first calls `effect` on itself."""

    def __init__(self, effect=lambda net, x: None):
        super().__init__()
        self.layer = nn.Linear(2, 1)
        self.register_buffer("total", flow.ones(2))
        self.register_buffer("previous", flow.zeros(2))
        self.effect, self.cache = effect, None

    def forward(self, x):
        self.effect(self, x)
        return self.layer(x + self.total - self.previous).square().mean()


def training(net):
    return Step(net, flow.optim.SGD(net.parameters(), lr=0.01))


def eager_step(net, x, micro_batches=1):
    net.zero_grad()
    for part in x.chunk(micro_batches):
        (net(part) / micro_batches).backward()
    flow.optim.SGD(net.parameters(), lr=0.01).step()


def assert_same_state(ours, theirs):
    for a, b in zip(ours.state_dict().values(), theirs.state_dict().values(), strict=True):
        assert_allclose(a.numpy(), b.numpy(), rtol=1e-5, atol=1e-6)


def assign_buffers(net, x):
    net.total, net.previous = net.total + x.mean(0), net.total


def assign_data(net, x):
    net.total.data = net.total + x.mean(0)
    net.layer.weight.data = net.layer.weight.data.clamp(-0.1, 0.1)


def clamp_weight(net, x):
    net.layer.weight.detach().clamp_(-0.1, 0.1)


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("zero", [False, True])
@pytest.mark.parametrize("effect", [assign_buffers, assign_data, clamp_weight])
def test_changes_to_state_last(effect, zero, micro_batches):
    net = flow.shard(Net(effect), ALONE["placement"])
    net.layer.weight.detach().fill_(0.5)
    twin, graph = copy.deepcopy(net), training(net)
    graph.config.set_gradient_accumulation_steps(micro_batches)
    graph.config.enable_zero(zero, shard_min_size=1)
    for _ in range(3):
        x = flow.randn(4, 2, **ALONE)
        graph(x)
        eager_step(twin, x, micro_batches)
        assert_same_state(net, twin)


def test_state_cannot_change_its_shape():
    def grow(net, x):
        net.total = net.total[None]

    net = Net(grow)
    with pytest.raises(RuntimeError, match=r"test_side_effects.py:\d+ gives total the shape"):
        training(net)(flow.ones(4, 2))
    assert net.total.tolist() == [1, 1]


def test_a_cache_that_build_fills_does_not_spoil_the_module():
    def fill(net, x):
        if net.cache is None:
            net.cache = flow.ones(2)
        assert (x + net.cache).shape == x.shape

    net = Net(fill)
    graph = training(net)
    for run, rows in [(graph, 2), (graph, 3), (net, 2)]:
        run(flow.ones(rows, 2))


def test_a_plain_attribute_may_be_state_too():
    def count(net, x):
        net.cache = net.cache + 1

    net = Net(count)
    net.cache = flow.zeros(())
    graph = training(net)
    for calls in (1, 2):
        graph(flow.ones(4, 2))
        assert net.cache.item() == calls


def test_a_hook_on_a_parameter_changes_its_gradient():
    net, x = Net(), flow.ones(4, 2)
    twin = copy.deepcopy(net)
    for each in (net, twin):
        each.layer.weight.register_hook(lambda grad: grad * -3)
    training(net)(x)
    eager_step(twin, x)
    assert_same_state(net, twin)


def test_a_replaced_or_unfrozen_parameter_shows_in_the_next_call():
    net, x = Net(), flow.ones(4, 2)
    net.layer.bias.requires_grad = False
    twin, graph = copy.deepcopy(net), training(net)
    for change in (
        lambda net: None,
        lambda net: net.layer.bias.requires_grad_(),
        lambda net: setattr(net, "total", flow.full((2,), 3.0)),
    ):
        change(net)
        change(twin)
        graph(x)
        eager_step(twin, x)
        assert_same_state(net, twin)


@pytest.mark.parametrize("layout", [{}, ALONE])
def test_a_written_input_cannot_have_a_second_name(layout):
    x, captured = flow.zeros(4, 2, **layout), flow.zeros(2, 2, **layout)
    graph = nn.Graph.trace(lambda a, b: a.add_(1) + b + captured)
    assert graph(x[:2], x[2:]).tolist() == [[1, 1], [1, 1]]
    half = x[:2]
    for inputs in [(half, half), (captured, half)]:
        with pytest.raises(RuntimeError, match="input 0, which shares memory"):
            graph(*inputs)


def test_an_entry_that_a_tensor_picks_can_be_added_to():
    @nn.Graph.trace
    def graph(x, i):
        x[i] += 1

    x = flow.zeros(3)
    graph(x, flow.tensor(1))
    assert x.tolist() == [0, 1, 0]


def test_a_seed_in_build_acts_in_every_call():
    def noise():
        fresh = flow.rand(2)
        return fresh, flow.rand(2, generator=flow.Generator().manual_seed(3))

    graph = nn.Graph.trace(noise)
    (first, seeded), (second, again) = graph(), graph()
    assert seeded.tolist() == again.tolist() == noise()[1].tolist()
    assert first.tolist() != second.tolist()


def test_a_traced_tensor_prints_without_its_values():
    assert nn.Graph.trace(repr)(flow.ones(2, 3)) == "tensor(..., size=(2, 3))"


def test_a_square_does_not_overflow_under_mixed_precision():
    graph = nn.Graph.trace(lambda x: ((x @ x) ** 2).mean())
    graph.config.enable_amp()
    assert graph(flow.full((1, 1), 32.0)).item() == 2**20


def test_a_users_backward_may_mix_precisions():
    class Product(flow.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x)
            return x @ weight

        @staticmethod
        def backward(ctx, grad):
            return None, ctx.saved_tensors[0].T @ grad

    weight = nn.Parameter(flow.ones(2, 1))
    graph = nn.Graph.trace(lambda x: Product.apply(x, weight).sum().backward())
    graph.add_optimizer(flow.optim.SGD([weight], lr=1))
    graph.config.enable_amp()
    graph(flow.ones(3, 2))
    assert weight.tolist() == [[-2], [-2]]
