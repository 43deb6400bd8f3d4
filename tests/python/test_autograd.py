import math

import numpy as np
import pytest

import plait as flow


def leaf(*values):
    return flow.tensor(values, dtype=flow.float64, requires_grad=True)


def test_gradients_accumulate_in_one_tensor_of_their_own():
    x, y, seed = leaf(1, 2), leaf(3, 4), flow.ones(2, dtype=flow.float64)
    (x + y).backward(seed)
    first = x.grad
    (x * x).sum().backward()
    assert x.grad is first
    assert (first.tolist(), y.grad.tolist(), seed.tolist()) == ([3, 5], [1, 1], [1, 1])


def test_changing_a_saved_tensor_is_an_error():
    x = leaf(1, 2)
    for change in (lambda y: y.add_(1), lambda y: y[0].zero_(), lambda y: y.detach().mul_(2)):
        y = x.exp()
        change(y)
        with pytest.raises(RuntimeError, match="exp saved for its gradient has been modified"):
            y.sum().backward()


def test_a_tensor_that_the_gradient_does_not_read_may_change():
    x = leaf(1, 2)
    hidden = x + 0
    product = hidden * flow.tensor([3.0, 4.0])
    hidden += 1
    product.sum().backward()
    assert x.grad.tolist() == [3, 4]


def test_a_leaf_is_written_only_without_grad():
    x = leaf(1, 2)
    for target in (x, x[:1]):
        with pytest.raises(RuntimeError, match="leaf Variable"):
            target.add_(1)
    with flow.no_grad():
        x += 1
    assert (x.tolist(), x.is_leaf) == ([2, 3], True)


def test_a_second_pass_needs_a_retained_graph():
    x = leaf(3)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad.item() == 12
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


def test_bad_roots_are_named():
    with pytest.raises(RuntimeError, match="scalar outputs"):
        leaf(1, 2).backward()
    with pytest.raises(RuntimeError, match="does not require grad"):
        flow.ones(1).backward()
    with pytest.raises(RuntimeError, match="shape and placement must match"):
        leaf(1, 2).backward(flow.ones(3))


def test_grad_returns_and_does_not_accumulate():
    x, unused = leaf(2), leaf(1)
    middle = x * 3
    grads = flow.autograd.grad(middle * middle, [x, middle, unused], allow_unused=True)
    assert (grads[0].item(), grads[1].item(), grads[2], x.grad) == (36, 12, None, None)
    with pytest.raises(RuntimeError, match="allow_unused"):
        flow.autograd.grad(x * 2, unused)


def test_backward_may_be_limited_to_some_inputs():
    x, y = leaf(2), leaf(5)
    flow.autograd.backward(x * y, inputs=[x, x])
    assert (x.grad.item(), y.grad) == (5, None)


def test_higher_derivatives():
    x = leaf(0.5)
    (first,) = flow.autograd.grad(x.tanh() + x.exp() * x, x, create_graph=True)
    (second,) = flow.autograd.grad(first, x)
    t = math.tanh(0.5)
    assert second.item() == pytest.approx(-2 * t * (1 - t * t) + math.exp(0.5) * 2.5)


def test_hooks_see_and_replace_gradients():
    x, seen = leaf(1), []
    middle = x * 3
    middle.retain_grad()
    middle.register_hook(lambda grad: grad * 10)
    middle.register_hook(lambda grad: grad * 100).remove()
    x.register_hook(lambda grad: seen.append(grad.item()))
    (middle + middle).backward()
    assert (middle.grad.item(), seen, x.grad.item()) == (20, [60], 60)


def test_grad_modes_nest_and_decorate():
    x = leaf(1)

    @flow.no_grad()
    def generate():
        yield (x * 2).requires_grad

    with flow.no_grad():
        with flow.enable_grad():
            assert (x * 2).requires_grad
        assert not (x * 2).requires_grad
    for tracked in generate():
        assert (tracked, flow.is_grad_enabled()) == (False, True)
    with flow.set_grad_enabled(False):
        assert not flow.no_grad(flow.is_grad_enabled)()
    assert flow.is_grad_enabled()


def test_long_chains_do_not_overflow_the_stack():
    x = leaf(1)
    y, view = x, flow.ones(2, 2)
    for _ in range(100_000):
        y, view = -y, view.t()
    y.backward()
    del y, view
    assert x.grad.item() == 1


class ScaledExp(flow.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        y = (x * scale).exp()
        ctx.save_for_backward(y)
        ctx.scale = scale
        return y, x.argmax(), x * 2

    @staticmethod
    def backward(ctx, dy, _, ddoubled):
        return dy * ctx.saved_tensors[0] * ctx.scale + ddoubled * 2, None


def test_a_function_has_its_own_backward_and_can_be_differentiated_twice():
    x = leaf(0.5)
    y, index, _ = ScaledExp.apply(x, 3)
    assert not index.requires_grad
    (first,) = flow.autograd.grad(y, x, create_graph=True)
    first.backward()
    np.testing.assert_allclose([first.item(), x.grad.item()], np.exp(1.5) * np.array([3, 9]))


def test_a_function_checks_what_it_saved_and_what_it_returns():
    y = ScaledExp.apply(leaf(1), 3)[0]
    y += 1
    with pytest.raises(RuntimeError, match="modified"):
        y.backward()

    class Wrong(flow.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, dy: dy[:1])

    with pytest.raises(RuntimeError, match="Wrong returned an invalid gradient"):
        Wrong.apply(leaf(1, 2)).sum().backward()


def test_a_function_may_write_through_a_view():
    class Triple(flow.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(3)

        backward = staticmethod(lambda ctx, dy: dy * 3)

    x = leaf(1, 2)
    y = x + 0
    Triple.apply(y[1:])
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([1, 6], [1, 3])
