"""DistributedDataParallel."""

import copy
import functools
import gc
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import plait as flow
from plait import comm, nn
from plait.nn.parallel import DistributedDataParallel
from plait.utils.checkpoint import checkpoint, checkpoint_sequential
from support.on_ranks import as_test, scenario

rank = flow.env.get_rank()


def small_model(seed):
    flow.manual_seed(seed)
    return flow.nn.Sequential(flow.nn.Linear(4, 8), flow.nn.Tanh(), flow.nn.Linear(8, 2))


@scenario(3)
def data_parallel_training_equals_one_process_on_the_whole_batch():
    batch = flow.tensor(np.random.default_rng(0).normal(size=(6, 4)), dtype=flow.float32)
    for options in ({}, {"bucket_size": 3}, {"use_bucket": False}, {"bucket_cap_mb": 1e-4}):
        alone, copied = small_model(0), small_model(rank)
        assert DistributedDataParallel(copied, **options) is copied
        for model, rows in [(alone, batch), (copied, batch[2 * rank : 2 * rank + 2])]:
            optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(3):
                optimizer.zero_grad()
                for scale in (1, 2):
                    model(rows * scale).square().mean().backward()
                optimizer.step()
        for ours, expected in zip(copied.parameters(), alone.parameters(), strict=True):
            assert_allclose(ours.numpy(), expected.numpy(), atol=1e-6)


@scenario(3)
def a_bucket_starts_before_the_backward_pass_ends():
    model, started = DistributedDataParallel(small_model(0), bucket_size=2), []
    hidden = model[0](flow.ones(1, 4))
    with comm.trace() as trace:
        hidden.register_hook(lambda _: started.extend(trace.events))
        model[1:](hidden).sum().backward()
    assert [event.nbytes for event in started] == [4 * (8 * 2 + 2)]
    assert len(trace.events) == 2


@scenario(3)
def an_unused_parameter_adds_zero_and_buffers_follow_rank_0():
    class Heads(flow.nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = flow.nn.ModuleList(flow.nn.Linear(1, 1, bias=False) for _ in range(3))
            self.register_buffer("scale", flow.tensor(rank + 3.0))

        def forward(self, x):
            return self.heads[rank](x) * self.scale

    model = DistributedDataParallel(Heads(), bucket_size=1)
    model(flow.full((1, 1), rank + 1.0)).backward()
    assert_allclose([head.weight.grad.item() for head in model.heads], [1, 2, 3], 1e-6)


@scenario(3)
def two_forwards_may_share_a_backward_and_a_layer_may_be_unfrozen():
    class Scaled(flow.nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.scale

    model = Scaled(1, 1).bfloat16()
    model.register_buffer("scale", flow.tensor(rank + 3.0).bfloat16())
    model.weight.requires_grad = False
    DistributedDataParallel(model).weight.requires_grad = True
    x = flow.full((1, 1), 2.0**rank).bfloat16()
    (model(x) + model(x)).backward()
    assert (model.weight.grad.item(), model.bias.grad.item()) == (14, 6)


class Branches(nn.Module):
    """The gradient of each weight that is chosen is the input."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(nn.Parameter(flow.ones(())) for _ in range(3))

    def forward(self, x, *chosen):
        return sum((self.weights[each] * x for each in chosen), x * 0)

    def grads(self):
        return [None if each.grad is None else each.grad.item() for each in self.weights]


def own(scale=3.0):
    """Its mean over the three ranks is twice `scale`."""
    return flow.tensor(scale * (rank + 1))


@scenario(3)
def a_parameter_that_no_rank_used_is_left_alone():
    model = DistributedDataParallel(Branches(), find_unused_parameters=True, bucket_size=2)
    model(own(), *([0, 1] if rank == 2 else [0])).backward()
    assert model.grads() == [6, 3, None]
    model.weights[1].grad.fill_(0.1 + rank)
    model(own(), 0).backward()
    assert model.grads() == [12, np.float32(0.1 + rank), None]


@scenario(3)
def a_rank_that_used_no_parameter_still_takes_part():
    model = DistributedDataParallel(Branches())
    model(own().requires_grad_(), *([1] if rank else [])).backward()
    assert model.grads() == [None, 5, None]
    x = own().requires_grad_()
    with comm.trace() as trace:
        flow.autograd.grad(model(x, 0), x)
    assert not trace.events


@scenario(3)
def no_sync_adds_up_on_each_rank_until_the_next_pass():
    model = DistributedDataParallel(Branches())
    with comm.trace() as trace:
        with model.no_sync():
            model(own(), 0, 1).backward()
            late = model(own(), 0)
        late.backward()
        model.require_backward_grad_sync = False
        model(own(), 0).backward()
        model.require_backward_grad_sync = True
    assert (trace.events, model.grads()) == ([], [9 * (rank + 1), 3 * (rank + 1), None])
    model(own(), 0).backward()
    assert model.grads() == [24, 6, None]

    with model.no_sync():
        model(own(), 2).backward()
    model.zero_grad()
    model(own(), 0).backward()
    assert model.grads() == [6, None, None]


@scenario(3)
def it_takes_pytorchs_arguments_and_refuses_what_it_cannot_do():
    plain = small_model(0)
    keys = list(plain.state_dict())
    options = {"gradient_as_bucket_view": True, "static_graph": True, "bucket_cap_mb": 25}
    model = DistributedDataParallel(plain, [rank], rank, **options)
    assert model.module is plain and list(model.state_dict()) == keys
    with comm.trace() as trace:
        model(flow.ones(1, 4)).sum().backward()
    assert len(trace.events) == 1
    for bad in ({"device_ids": [0, 1]}, {"process_group": [0]}, {"bucket_cap_mb": -1}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            DistributedDataParallel(small_model(0), **bad)


@scenario(3)
def a_copy_is_a_plain_model():
    model = nn.Sequential(DistributedDataParallel(nn.Linear(1, 1, bias=False)))
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with comm.trace() as trace:
            copied(own().reshape(1, 1)).backward()
        assert (trace.events, copied[0].weight.grad.item()) == ([], 3 * (rank + 1))
        assert not hasattr(copied[0], "no_sync") and not hasattr(copied[0], "module")
    assert model[0].weight.grad is None


@scenario(3)
def a_deleted_model_is_freed_at_once():
    gc.collect()
    gc.disable()
    before = flow.memory.held()
    model = DistributedDataParallel(small_model(0))
    model(flow.ones(1, 4)).sum().backward()
    watched, bias = weakref.ref(model), model[2].bias
    del model
    with comm.trace() as trace:
        bias.sum().backward()
    del bias
    comm.barrier()
    assert (watched(), trace.events, flow.memory.held()) == (None, [], before)
    gc.enable()


@scenario(3)
def one_rank_may_evaluate_alone_with_the_buffers_of_rank_0():
    model = DistributedDataParallel(nn.BatchNorm1d(1, momentum=1.0))
    for ends_step in (True, False):
        loss = model.train()(flow.tensor([[0.0], [2.0]]) + rank + ends_step).sum()
        if ends_step:
            loss.backward()
        if rank == 1 or not ends_step:
            with flow.no_grad():
                assert model.module.eval()(flow.tensor([[1.0 + ends_step]])).item() == 0


@scenario(3)
def a_new_layer_starts_from_rank_0_and_the_old_one_is_let_go():
    model = DistributedDataParallel(nn.Sequential(nn.Linear(1, 1, bias=False)))
    old = weakref.ref(model[0].weight)
    model[0] = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model[0].weight, rank + 5)
    model(own().reshape(1, 1)).backward()
    assert (model[0].weight.item(), model[0].weight.grad.item(), old()) == (5, 6, None)


@scenario(3)
def a_parameter_of_two_models_is_averaged_once():
    shared = Branches()
    first = DistributedDataParallel(DistributedDataParallel(shared))
    second = Branches()
    second.weights[0] = shared.weights[0]
    DistributedDataParallel(second)
    for count, model in enumerate([first, second, first], 1):
        with comm.trace() as trace:
            model(own(), 0).backward()
        assert (len(trace.events), shared.grads()[0]) == (1, 6 * count)


@scenario(3)
def narrow_gradients_are_summed_in_float32():
    model = DistributedDataParallel(Branches().half())
    # A third of the least float16 is no float16, and three of the largest overflow.
    for value in (2.0**-24, 65504.0):
        model.zero_grad()
        model(flow.tensor(value).half(), 0).backward()
        assert model.grads() == [value, None, None]


@scenario(3)
def hooks_see_this_ranks_gradient_and_may_fail_a_pass():
    model, seen = DistributedDataParallel(Branches(), bucket_size=1), []
    model.weights[2].register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.item()))
    failing = model.weights[0].register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(own(), 0, 2).backward()
    failing.remove()
    model.zero_grad()
    model(own(), 0, 2).backward()
    assert (seen, model.grads()) == ([3 * (rank + 1)] * 2, [6, None, 6])


@scenario(3)
def passes_inside_a_pass_are_averaged_with_it():
    class Reentrant(flow.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x.detach()
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            with flow.enable_grad():
                (model.weights[2] * ctx.x).backward()
            return grad

    model = DistributedDataParallel(Branches(), bucket_size=1)
    with comm.trace() as trace:
        model(Reentrant.apply(Reentrant.apply(own().requires_grad_())), 0).backward()
    assert (model.grads(), len(trace.events)) == ([6, None, 12], 3)


@scenario(3)
def a_model_may_be_checkpointed_from_outside_or_inside():
    def grads(wrap):
        flow.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
        wrap(DistributedDataParallel(model, bucket_size=1))(x).square().sum().backward()
        return [each.tolist() for each in (*(p.grad for p in model.parameters()), *model.buffers())]

    def inside(model):
        model.forward = functools.partial(checkpoint_sequential, list(model), 2)
        return model

    x = flow.tensor(np.random.default_rng(rank).normal(size=(5, 4)), dtype=flow.float32)
    expected = grads(lambda model: model)
    assert grads(lambda model: functools.partial(checkpoint, model)) == grads(inside) == expected


test_scenario = as_test(__file__)
