"""`utils.checkpoint` on local tensors. What it must equal is the same call without it."""

import contextlib
import copy
import gc
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import plait as flow
from plait import nn
from plait.utils.checkpoint import checkpoint, checkpoint_sequential


def direct(function, *args, **kwargs):
    return function(*args, **kwargs)


def assert_as_without(program):
    """`program(call)` gives the same tensors, and leaves the generators alike, either way."""
    outcomes = []
    for call in (direct, checkpoint):
        flow.manual_seed(0), random.seed(0), np.random.seed(0)
        tensors = [*program(call), flow.rand(2), flow.tensor([random.random(), np.random.rand()])]
        outcomes.append([(each.dtype, each.detach().double().numpy()) for each in tensors])
    for (dtype, expected), (our_dtype, ours) in zip(*outcomes, strict=True):
        assert our_dtype is dtype
        assert_array_equal(ours, expected)


def leaf(*shape):
    return flow.randn(*shape, requires_grad=True)


def block(width=4):
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout(0.3), nn.Tanh())


def grads_of(module):
    return [each.grad for each in module.parameters()]


@pytest.mark.parametrize("input_needs_grad", [False, True])
def test_gradients_and_dropout_masks_are_the_same(input_needs_grad):
    def program(call):
        model, x = block(), flow.randn(5, 4, requires_grad=input_needs_grad)
        y = call(model, call(model, x))
        (y * flow.rand(5, 4)).sum().backward()
        return [y, *grads_of(model), *([x.grad] if input_needs_grad else [])]

    assert_as_without(program)


def test_arguments_and_results_may_be_nested_and_need_not_be_tensors():
    def function(pair, *, scale, table):
        assert pair[0] is table["same"] and pair[0].tag == "first"
        pair.append(None)
        assert len(pair) == 3
        return {"sum": (pair[0] * pair[1]).sin() * scale, "unused": pair[1].exp()}, "text", None

    def program(call):
        a, b = leaf(3), leaf(3)
        pair = [a * 2, b]
        pair[0].tag = "first"
        results, *others = call(function, pair, scale=3, table={"same": pair[0]})
        assert others == ["text", None]
        pair.clear()
        results["sum"].sum().backward()
        return a.grad, b.grad

    assert_as_without(program)


def test_checkpoints_nest():
    def program(call):
        first, second, x = block(), block(), leaf(5, 4)

        def middle(x):
            return call(second, call(first, x.sin()).exp()).cos()

        call(lambda x: call(middle, middle(x)).tanh(), x).sum().backward()
        return [x.grad, *grads_of(first), *grads_of(second)]

    assert_as_without(program)


def test_grad_a_retained_graph_and_second_derivatives():
    def program(call):
        x, weight = leaf(3), leaf(3)
        y = call(lambda x: nn.functional.dropout((x * weight).tanh(), 0.2).exp(), x * 1).sum()
        (by_weight,) = flow.autograd.grad(y, weight, retain_graph=True)
        (by_x,) = flow.autograd.grad(y, x, create_graph=True)
        (by_x.square().sum() + y).backward()
        with pytest.raises(RuntimeError, match="second time"):
            y.backward()
        return by_weight, by_x, x.grad, weight.grad

    assert_as_without(program)


def test_the_function_may_take_gradients_itself():
    def program(call):
        x, weight = leaf(3), leaf(3)

        def force(x):
            energy = call(lambda x: (x * weight).sin(), x).sum()
            return flow.autograd.grad(energy, x, create_graph=True)[0].exp()

        call(force, x).sum().backward()
        return x.grad, weight.grad

    assert_as_without(program)


class Gate(flow.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        y = (x * weight).exp()
        ctx.save_for_backward(x, None, weight, y, x + 1)
        ctx.weight = weight
        return y

    @staticmethod
    def backward(ctx, dy):
        x, _, weight, y, shifted = ctx.saved_tensors
        assert weight is ctx.weight and shifted.equal(x + 1)
        return dy * y * weight, dy * y * x


def test_functions_and_hooks_act_once():
    def program(call):
        x, weight, seen = leaf(3), nn.Parameter(flow.randn(3)), []

        def function(x):
            x.register_hook(lambda grad: seen.append(grad) or grad * 2)
            return Gate.apply(x.sin(), weight).sin()

        (first,) = flow.autograd.grad(call(function, x * 1).sum(), x, create_graph=True)
        first.sum().backward()
        return [x.grad, weight.grad, *seen]

    assert_as_without(program)


class Stateful(nn.Module):
    """It changes its state in three ways, and then uses that."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(flow.randn(4, 4))
        self.register_buffer("vector", flow.randn(4))
        self.register_buffer("mean", flow.zeros(4))
        self.register_buffer("scale", flow.ones(4))

    def forward(self, x):
        with flow.no_grad():
            self.vector[1:] = (self.weight @ self.vector).tanh()[1:]
            self.mean = 0.5 * self.mean + x[0]
            self.scale.data = self.scale * 1.5
        return ((x - self.mean) @ self.weight * self.scale + self.vector).sin()


@pytest.mark.parametrize("depth", [1, 2])
def test_state_changes_once_and_the_second_run_finds_it_as_the_first_did(depth):
    def program(call):
        model = nn.Sequential(nn.BatchNorm1d(4), Stateful(), nn.BatchNorm1d(4, momentum=None))
        nested = [call] * (depth - 1)
        y = call(*nested, model, call(*nested, model, flow.randn(6, 4)))
        (y * model[1].vector).square().sum().backward()
        assert model[0].num_batches_tracked.item() == 2
        return [*grads_of(model), *model.buffers()]

    assert_as_without(program)


@pytest.mark.parametrize("depth", [1, 2])
def test_the_function_may_write_to_its_input_and_to_what_it_captured(depth):
    def program(call):
        x, total = leaf(6), flow.ones(3)

        def function(part):
            total.add_(part.mul_(3).relu_())
            return (part * total).sin()

        def outer(hidden):
            return call(function, hidden[1::2]) if depth == 2 else function(hidden[1::2])

        hidden = x * 2
        loss = call(outer, hidden).sum() + (hidden * hidden).sum() + total.sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return x.grad, hidden, total

    assert_as_without(program)


def test_every_generator_gives_the_same_again():
    def program(call):
        x, own = leaf(8), flow.Generator().manual_seed(1)

        def function(x):
            x = (x * flow.rand(8, generator=own) * random.random() * np.random.rand()).sin()
            flow.manual_seed(5)
            return x * flow.randn(8)

        y = call(function, x)
        (y * flow.rand(8) * random.random()).sum().backward()
        return x.grad, flow.rand(2, generator=own)

    assert_as_without(program)


@pytest.mark.parametrize("in_forward", [False, True])
def test_the_second_run_has_the_autocast_of_the_first(in_forward):
    def program(call):
        model = block()
        with flow.autocast("cpu", enabled=in_forward):
            y = call(model, flow.randn(5, 4))
        with flow.autocast("cpu", enabled=not in_forward):
            y.float().sum().backward()
        return [y, *grads_of(model)]

    assert_as_without(program)


def test_only_inputs_are_kept_and_one_segment_at_a_time_comes_back():
    size = 64 * 1024 * 4
    model = nn.Sequential(*(nn.Tanh() for _ in range(32)))
    x = leaf(64, 1024)

    def activations(run, retain_graph=False):
        x.grad = None
        gc.collect()
        start = flow.memory.held()
        flow.memory.reset_peak()
        loss = run(x).sum()
        kept = flow.memory.held() - start
        loss.backward(retain_graph=retain_graph)
        return (
            kept // size,
            (flow.memory.peak() - start) // size,
            (flow.memory.held() - start) // size,
        )

    def in_fours(x, first=0, count=32):
        for start in range(first, first + count, 4):
            x = checkpoint(model[start : start + 4], x)
        return x

    def in_halves(x):
        return checkpoint(in_fours, checkpoint(in_fours, x, 0, 16), 16, 16)

    assert activations(model) == (32, 33, 1)
    assert activations(in_fours) == (7, 12, 1)
    assert activations(in_fours, retain_graph=True) == (7, 13, 8)
    assert activations(in_halves) == (1, 9, 1)
    weight = nn.Parameter(flow.ones(()))
    assert activations(lambda x: checkpoint(lambda x: Gate.apply(x.sin(), weight), x))[0] == 0


def test_a_sequence_is_cut_into_segments():
    model, x, calls = nn.Sequential(*(block() for _ in range(5))), flow.randn(3, 4), []
    expected = copy.deepcopy(model)
    for number, layer in enumerate(model):
        layer.register_forward_pre_hook(lambda *_, number=number: calls.append(number))
    for run in (expected, lambda x: checkpoint_sequential(model, 2, x, use_reentrant=False)):
        flow.manual_seed(0)
        run(x).sum().backward()
    assert calls == [0, 1, 2, 3, 4, 0, 1]
    assert all(map(flow.equal, grads_of(model), grads_of(expected)))
    with pytest.raises(ValueError, match="5 functions do not form 6 segments"):
        checkpoint_sequential(model, 6, x)


def test_each_run_has_its_own_context_and_without_grad_there_is_one():
    entered = []

    @contextlib.contextmanager
    def named(name):
        entered.append(name)
        yield

    y = checkpoint(flow.sin, leaf(1), context_fn=lambda: (named("first"), named("second")))
    y.backward()
    assert entered == ["first", "second"]
    with flow.no_grad():
        assert not flow.utils.checkpoint.checkpoint(flow.sin, leaf(1)).requires_grad


def test_what_would_change_the_second_run_is_an_error():
    model, x, shift = block(), leaf(2, 4), flow.ones(4)
    for change, message in [
        (lambda: model.eval(), "did other work"),
        (lambda: x.detach().add_(1), "that checkpoint saved .* has been modified"),
        (lambda: shift.zero_(), r"shape \(4,\) that the function read has been modified"),
    ]:
        model.train()
        y = checkpoint(lambda x: model(x + shift * 2), x)
        change()
        with pytest.raises(RuntimeError, match=message):
            y.sum().backward()
    with pytest.raises(RuntimeError, match=r"that exp saved .* has been modified"):
        checkpoint(lambda x: x.exp().add_(1), x).sum().backward()


def test_an_error_in_either_run_leaves_the_state_as_it_was():
    norm, fails = nn.BatchNorm1d(2), [False, True, False, True]

    def function(x):
        y = norm(x)
        if fails.pop(0):
            raise KeyError
        return y

    loss = checkpoint(function, leaf(3, 2)).sum()
    with pytest.raises(KeyError):
        loss.backward(retain_graph=True)
    loss.backward()
    assert (norm.num_batches_tracked.item(), norm.bias.grad.tolist()) == (1, [3, 3])
    with pytest.raises(KeyError):
        checkpoint(function, leaf(3, 2))
    assert not flow._C.is_checkpointing()
