"""What autograd holds is freed, in cycles and in chains of any length."""

import gc
import subprocess
import sys
import textwrap
import weakref

import pytest

import plait as flow
from plait import nn
from plait.utils.checkpoint import checkpoint


class Holding(flow.autograd.Function):
    @staticmethod
    def forward(ctx, x, held):
        ctx.held = held
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        ctx.held.note()
        return grad * 2, None


class Model(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.notes = 0

    def note(self, *_):
        self.notes += 1

    def noting(self, x):
        self.note()
        return self(x).tanh()


def hooked_parameter(model, x):
    model.weight.register_hook(model.note)
    return model(x)


def post_accumulate_hook(model, x):
    model.weight.register_post_accumulate_grad_hook(model.note)
    return model(x)


def hooked_activation(model, x):
    hidden = model(x)
    hidden.register_hook(model.note)
    return hidden


def backward_hook(model, x):
    model.register_full_backward_hook(model.note)
    return model(x)


def data_parallel(model, x):
    nn.parallel.DistributedDataParallel(model)
    return hooked_parameter(model, x)


TIES = [
    hooked_parameter,
    post_accumulate_hook,
    hooked_activation,
    backward_hook,
    data_parallel,
    lambda model, x: Holding.apply(model(x), model),
    lambda model, x: checkpoint(checkpoint, model.noting, x),
]


@pytest.fixture
def held():
    gc.collect()
    before = flow.memory.held()
    return lambda: flow.memory.held() - before


def tied_model(tie):
    """Several of its attributes share a graph, deep in which something refers to the model."""
    model = Model()
    hidden = tie(model, flow.ones(2, 4)).sin()
    model.results = [hidden.exp().sum(), hidden.cos()[0], hidden.grad_fn]
    return model


@pytest.mark.parametrize("create_graph", [None, False, True])
@pytest.mark.parametrize("tie", TIES)
def test_a_cycle_through_autograd_is_freed(tie, create_graph, held):
    model = tied_model(tie)
    if create_graph is not None:
        model.results[0].backward(retain_graph=True, create_graph=create_graph)
    watched = weakref.ref(model)
    del model
    gc.collect()
    assert (watched(), held()) == (None, 0)


@pytest.mark.parametrize("tie", [each for each in TIES if each is not post_accumulate_hook])
def test_a_cycle_lives_while_a_tensor_outside_leads_to_it(tie, held):
    model = tied_model(tie)
    loss, watched, notes = model.results[0] * 2, weakref.ref(model), model.notes
    del model
    gc.collect()
    loss.register_hook(lambda grad: grad + 0 * gc.collect())
    loss.backward(retain_graph=True)
    assert watched().notes > notes
    del loss
    gc.collect()
    assert (watched(), held()) == (None, 0)


def test_a_cycle_with_no_container_in_it_is_freed(held):
    x = flow.ones(4, requires_grad=True)
    x.register_hook(x.mul)
    del x
    gc.collect()
    assert held() == 0


def test_young_collections_free_a_context_that_holds_its_output(held):
    class Remembering(flow.autograd.Function):
        @staticmethod
        def forward(ctx, x, box):
            ctx.box = box
            return x * 2

    x, box = flow.ones(4, requires_grad=True), []
    gc.disable()
    try:
        box.append(Remembering.apply(x, box))
        del x, box
        gc.collect(0)
    finally:
        gc.enable()
    assert held() == 0


def test_a_finaliser_may_bring_a_graph_back():
    rescued, seen = [], []

    class Rescuer:
        def __del__(self):
            rescued.append(self.loss * 3)
            del self.loss

    owner = Rescuer()
    owner.loss = flow.ones((), requires_grad=True) * 2
    owner.loss.register_hook(lambda grad, owner=owner: seen.append(grad.item()))
    del owner
    gc.collect()
    rescued[0].backward()
    assert seen == [3]


CHAINS = """
    import gc
    import threading

    import plait as flow
    from plait.utils.checkpoint import checkpoint

    class Same(flow.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        backward = staticmethod(lambda ctx, grad: grad)

    def chain(step, x):
        for _ in range(5000):
            x = step(x)
        return x

    def hooked(x):
        y = x * 1
        y.register_hook(lambda grad, x=x: None)
        return y

    def with_grad(x):
        y = flow.ones(2, 2)
        y.grad = x
        return y

    def main():
        ranks = {"placement": flow.placement.all("cpu"), "sbp": flow.sbp.split(0)}
        for layout in ({}, ranks):
            leaf = flow.ones(2, 2, requires_grad=True, **layout)
            base = leaf * 1
            view = chain(flow.t, base)
            base.mul_(2)
            view.mul_(3)
            view.sum().backward()
            assert (base.tolist(), leaf.grad.tolist()) == ([[6, 6]] * 2,) * 2
        for step in (Same.apply, hooked, lambda x: checkpoint(flow.abs, x), lambda x: x.max(x)):
            leaf = flow.ones(2, 2, requires_grad=True)
            chain(step, leaf)
            end = chain(step, leaf)
            gc.collect()
            end.sum().backward()
            assert leaf.grad.tolist() == [[1, 1]] * 2
        for step in (with_grad, lambda x: flow.from_numpy(x.numpy()), flow.from_dlpack):
            chain(step, flow.ones(2, 2))
        done.append(True)

    done = []
    # On a small stack, a short chain is enough to show a recursion.
    threading.stack_size(256 * 1024)
    thread = threading.Thread(target=main)
    thread.start()
    thread.join()
    assert done and flow.memory.held() == 0, flow.memory.held()
"""


def test_a_sum_of_many_datasets_is_read_without_recursion():
    class Stream(flow.utils.data.IterableDataset):
        def __iter__(self):
            yield 1

    for part in (flow.utils.data.Subset([1], [0]), Stream()):
        total = part
        for _ in range(sys.getrecursionlimit()):
            total = total + part
        assert next(iter(total)) == 1


def test_no_chain_is_followed_by_recursion():
    subprocess.run([sys.executable, "-c", textwrap.dedent(CHAINS)], check=True)
