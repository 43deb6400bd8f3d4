"""Modules, optimizers and constructors on four ranks. Every rank runs every `check_` function."""

import copy
import pickle

import numpy as np

import plait as flow
from plait import nn, optim
from plait.nn import functional as F
from plait.sbp import broadcast, partial_sum, split
from plait.utils.global_view import global_mode

LINE = flow.placement("cpu", [0, 1, 2, 3])
GRID = flow.placement("cpu", [[0, 1], [2, 3]])
LEFT, RIGHT = flow.placement("cpu", [0, 1]), flow.placement("cpu", [2, 3])
LAYOUTS = [
    (LINE, [split(0)]),
    (RIGHT, [partial_sum]),
    (GRID, [split(0), split(0)]),
    (GRID, [partial_sum, split(0)]),
]


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-10, atol=1e-10, strict=True)


def raises(error, attempt):
    try:
        attempt()
    except error:
        return True
    return False


def check_constructors_give_the_local_values():
    for make in (
        lambda **layout: flow.full((3, 2), 7, **layout),
        lambda **layout: flow.arange(1, 4, 0.5, **layout),
        lambda **layout: flow.linspace(0, 1, 7, **layout),
        lambda **layout: flow.eye(3, 5, **layout),
        lambda **layout: flow.randn(6, 10, **layout),
        lambda **layout: flow.randint(9, (5, 2), **layout),
        lambda **layout: flow.randperm(7, **layout),
        lambda **layout: flow.Tensor([[1, 2], [3, 4], [5, 6]], **layout),
    ):
        flow.manual_seed(3)
        expected = make()
        for placement, sbp in LAYOUTS:
            flow.manual_seed(3)
            x = make(placement=placement, sbp=sbp)
            assert (x.placement, list(x.sbp)) == (placement, sbp)
            assert_close(x, expected)
            assert_close(pickle.loads(pickle.dumps(x)), expected)


def new_model():
    flow.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(7, 6, padding_idx=5), nn.BatchNorm1d(6), nn.Dropout(0.25), nn.Linear(6, 7)
    ).double()


def check_global_mode_builds_the_same_module_region_by_region():
    with global_mode(True, LINE, split(0)):
        model = new_model()
        flow.memory.reset_peak()
        before = flow.memory.peak()
        layers = nn.Linear(512, 512), nn.Embedding(512, 512, padding_idx=0)
    assert flow.memory.peak() - before < layers[0].weight.nbytes
    for ours, theirs in zip(
        model.state_dict().values(), new_model().state_dict().values(), strict=True
    ):
        assert_close(ours, theirs)


def check_loading_converts_layouts_and_reads_whole_values_without_a_transfer():
    saved = new_model().state_dict()
    arrays = {name: x.numpy() for name, x in saved.items()}
    for array in arrays.values():
        array.setflags(write=False)
    elsewhere = flow.shard(new_model(), LEFT, {"3.weight": split(1)}).state_dict()
    for placement, sbp in LAYOUTS:
        for source in (saved, arrays, elsewhere):
            model = flow.shard(new_model(), placement, {"*.weight": sbp})
            for parameter in model.parameters():
                nn.init.constant_(parameter, 9)
            with flow.comm.trace() as trace:
                model.load_state_dict(source)
            assert source is elsewhere or not trace.events
            for name, x in model.state_dict().items():
                assert_close(x, saved[name])


def train(model, optimizer, place, seeds):
    for seed in seeds:
        flow.manual_seed(seed)
        tokens = place(flow.tensor([1, 5, 0, 6, 3, 1, 2]))
        optimizer.zero_grad(set_to_none=seed % 2 == 0)
        F.cross_entropy(model(tokens), tokens.flip(0), ignore_index=3).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


def check_training_survives_a_change_of_layout():
    def on_grid(x):
        return flow.tensor(x, placement=GRID, sbp=[split(0), broadcast])

    for make in (
        lambda p: optim.SGD(p, 0.1, 0.9, weight_decay=0.1),
        lambda p: optim.AdamW(p, 0.1, eps=1e-3),
        lambda p: optim.Adam(p, 0.1, eps=1e-3, amsgrad=True),
        lambda p: optim.Adagrad(p, 0.1, eps=1e-3),
        lambda p: optim.RMSprop(p, eps=1e-3, momentum=0.5, centered=True),
    ):
        expected, model = new_model(), new_model()
        train(expected, make(expected.parameters()), lambda x: x, range(4))

        optimizer = make(model.parameters())
        train(model, optimizer, lambda x: x, [0])
        flow.shard(model, GRID, {"*.weight": (broadcast, split(0))})
        train(model, optimizer, on_grid, [1, 2])
        resumed = flow.shard(copy.deepcopy(model), GRID, {"[03].weight": (split(1), split(0))})
        resumed_optimizer = make(resumed.parameters())
        resumed_optimizer.load_state_dict(optimizer.state_dict())
        train(resumed, resumed_optimizer, on_grid, [3])
        for name, x in expected.state_dict().items():
            assert_close(resumed.state_dict()[name], x)


def with_grad(values, placement, sbp):
    grad = flow.tensor(values, dtype=flow.float64, placement=placement, sbp=sbp)
    parameter = nn.Parameter(flow.zeros_like(grad))
    parameter.grad = grad
    return parameter


def check_clipping_across_stages_counts_each_replica_once():
    a, b = with_grad([3], LEFT, broadcast), with_grad([0, 4], RIGHT, split(0))
    assert nn.utils.clip_grad_norm_([a, b], 100, norm_type=1).item() == 7
    assert nn.utils.clip_grad_norm_([a, b], 100, norm_type="inf").item() == 4
    assert nn.utils.clip_grad_norm_([a, b], 1).item() == 5
    np.testing.assert_allclose(a.grad.tolist() + b.grad.tolist(), [0.6, 0, 0.8], rtol=1e-6)


def check_clipping_costs_one_small_all_reduce():
    parameters = [
        with_grad(np.ones((5, 6)), LINE, sbp) for sbp in (split(0), broadcast, split(1)) * 2
    ]
    with flow.comm.trace() as trace:
        norm = nn.utils.clip_grad_norm_(parameters, 1)
    assert [(event.kind, event.nbytes) for event in trace.events] == [("all_reduce", 8)]
    assert abs(norm.item() - 180**0.5) < 1e-12


def check_zero_grad_leaves_a_pending_reduction_alone():
    layer = flow.shard(nn.Linear(3, 3), LINE)
    optimizer = optim.SGD(layer.parameters())
    for set_to_none in (False, True):
        layer(flow.ones(5, 3, placement=LINE, sbp=split(0))).sum().backward()
        with flow.comm.trace() as trace:
            optimizer.zero_grad(set_to_none)
        assert not trace.events
        assert layer.weight.grad is None if set_to_none else not layer.weight.grad.any()


def check_reductions_over_a_split_class_axis_never_move_the_logits():
    labels = flow.tensor(np.arange(15).reshape(3, 5), placement=LINE, sbp=broadcast)
    weight = flow.ones(101, placement=LINE, sbp=broadcast)
    for sbp in (split(0), split(1), split(2)):
        logits = flow.randn(3, 101, 5, placement=LINE, sbp=sbp, requires_grad=True)
        with flow.comm.trace() as trace:
            F.cross_entropy(logits, labels).backward()
            F.cross_entropy(logits, labels, weight, label_smoothing=0.1).backward()
            F.nll_loss(logits, labels).backward()
            (logits.max(1).values + logits.var(1) + logits.norm(dim=1)).sum().backward()
            assert logits.grad.sbp == (sbp,)
        assert max(event.nbytes for event in trace.events) <= labels.nbytes, str(trace)


def check_half_precision_parts_do_not_overflow():
    x = flow.tensor([4e4] * 4 + [-4e4] * 4, dtype=flow.float16, placement=LINE, sbp=split(0))
    assert x.sum().item() == x.mean().item() == 0


def check_forbid_implicit_covers_compositions():
    x = flow.ones(4, 4, placement=LINE, sbp=split(0))
    with flow.comm.forbid_implicit():
        assert x.var(1).sbp == x.tril().sbp == (split(0),)
        assert raises(RuntimeError, lambda: x.var(0))


def check_bad_values_on_one_rank_raise_on_all():
    x = flow.tensor([0.5, 0.5, 0.5, -1], placement=LINE, sbp=split(0))
    assert raises(RuntimeError, lambda: flow.multinomial(x, 1))
    assert raises(RuntimeError, lambda: F.binary_cross_entropy(x, x))
    assert x.sum().item() == 0.5


def check_writing_to_the_array_of_a_global_tensor_leaves_it_alone():
    x = flow.ones(2, placement=LINE, sbp=broadcast)
    x.numpy()[:] = flow.env.get_rank()
    assert x.tolist() == [1, 1]


if __name__ == "__main__":
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
