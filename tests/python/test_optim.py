"""Optimizers, schedules and clipping, in one process."""

import copy

import pytest

import plait as flow
from plait import optim
from plait.optim import lr_scheduler as schedules

OPTIMIZERS = {
    "sgd": lambda params: optim.SGD(params, 0.1, momentum=0.9),
    "adam": lambda params: optim.Adam(params, 0.1, amsgrad=True),
    "adamw": lambda params: optim.AdamW(params, 0.1),
    "adagrad": lambda params: optim.Adagrad(params, 0.1, lr_decay=0.1),
    "rmsprop": lambda params: optim.RMSprop(params, 0.1, momentum=0.5, centered=True),
}


def train(optimizer, steps, scheduler=None):
    (weight,) = optimizer.param_groups[0]["params"]
    for _ in range(steps):
        optimizer.zero_grad()
        optimizer.step(lambda: weight.sin().sum().backward())
        if scheduler is not None:
            scheduler.step()
    return weight.tolist()


def new_layer():
    flow.manual_seed(0)
    return flow.nn.Linear(3, 1, bias=False, dtype=flow.float64)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda p: optim.SGD(p, 0.5, momentum=0.5), 1 - 0.5 * 2 - 0.5 * 3),
        (lambda p: optim.Adam(p, 0.25, eps=0), 1 - 0.25 - 0.25),
        (lambda p: optim.AdamW(p, 0.25, eps=0, weight_decay=1), (0.75 - 0.25) * 0.75 - 0.25),
        (lambda p: optim.Adagrad(p, 0.5, eps=0), 1 - 0.5 - 0.5 * 2 / 8**0.5),
        (lambda p: optim.RMSprop(p, 0.25, alpha=0.75, eps=0), 1 - 0.25 * 2 - 0.25 * 2 / 1.75**0.5),
    ],
)
def test_two_steps_with_a_gradient_of_two(make, expected):
    weight, unused = (flow.ones((), dtype=flow.float64, requires_grad=True) for _ in range(2))
    optimizer = make([weight, unused])
    weight.grad = flow.full_like(weight, 2)
    optimizer.step()
    optimizer.step()
    assert (weight.item(), unused.item()) == (pytest.approx(expected, abs=1e-12), 1)


@pytest.mark.parametrize("saved_after", [0, 3])
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_resumed_run_equals_one_that_never_stopped(make, saved_after):
    def start():
        layer = new_layer()
        optimizer = make(layer.parameters())
        stages = [schedules.LinearLR(optimizer, total_iters=2), schedules.StepLR(optimizer, 2)]
        return layer, optimizer, schedules.SequentialLR(optimizer, stages, [2])

    first, second = start(), start()
    train(first[1], saved_after, first[2])
    for source, target in zip(first, second, strict=True):
        target.load_state_dict(source.state_dict())
    assert train(first[1], 3, first[2]) == train(second[1], 3, second[2])


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_state_follows_a_parameter_that_becomes_global(make):
    layer = new_layer()
    optimizer = make(layer.parameters())
    train(optimizer, 2)
    expected = train(copy.deepcopy(optimizer), 2)
    layer.to_global(flow.placement("cpu", [0]), flow.sbp.split(1))
    assert train(optimizer, 2) == expected


def test_schedules_on_one_optimizer_multiply():
    optimizer = optim.SGD(new_layer().parameters(), 8.0)
    both = schedules.ChainedScheduler(
        [schedules.ConstantLR(optimizer, 0.25, 2), schedules.ExponentialLR(optimizer, 0.5)]
    )
    rates = []
    for _ in range(4):
        rates += both.get_last_lr()
        both.step()
    assert rates == [2, 1, 2, 1]


def test_clipping_scales_to_the_limit_and_counts_a_repeated_parameter_once():
    a, b = flow.zeros(1, requires_grad=True), flow.zeros(2, requires_grad=True)
    a.grad, b.grad = flow.tensor([3.0]), flow.tensor([0.0, 4.0])
    assert flow.nn.utils.clip_grad_norm_([a, b, a], 10).item() == 5
    assert b.grad.tolist() == [0, 4]
    optim.SGD([{"params": [a, b], "clip_grad_max_norm": 1.0}]).clip_grad()
    assert a.grad.tolist() + b.grad.tolist() == pytest.approx([0.6, 0, 0.8])
    a.grad.fill_(flow.inf)
    with pytest.raises(RuntimeError, match="not finite"):
        flow.nn.utils.clip_grad_norm_([a, b], 1, error_if_nonfinite=True)


class ByRows(optim.Optimizer):
    """As Adafactor does, it keeps state of other shapes than its parameter's."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @flow.no_grad()
    def step(self, closure):
        with flow.enable_grad():
            closure()
        (weight,) = self.param_groups[0]["params"]
        state, squares = self.state[weight], weight.grad.square().sum(1, keepdim=True)
        state["rows"] = state.get("rows", 0) + squares
        state["step"] = state.get("step", flow.zeros((), dtype=flow.int64)) + 1
        weight -= weight.grad / state["rows"] * 0.5 ** state["step"].item()


@pytest.mark.parametrize("way", ["state dict", "checkpoint"])
def test_an_optimizer_of_the_users_resumes_with_state_of_any_shape(way, tmp_path):
    first, second = (
        {"layer": layer, "optimizer": ByRows(layer.parameters())}
        for layer in (new_layer(), new_layer())
    )
    flow.shard(second["layer"], flow.placement("cpu", [0]), {"*": flow.sbp.split(1)})
    train(first["optimizer"], 2)
    if way == "checkpoint":
        flow.checkpoint.save(tmp_path, first)
        flow.checkpoint.load(tmp_path, second)
    else:
        for name, each in second.items():
            each.load_state_dict(first[name].state_dict())
    assert train(first["optimizer"], 2) == train(second["optimizer"], 2)


def test_a_built_in_optimizer_refuses_state_of_another_shape():
    saved = optim.Adam(new_layer().parameters())
    train(saved, 1)
    with pytest.raises(ValueError, match=r"exp_avg has shape \(1, 3\), but its parameter"):
        optim.Adam([flow.ones(2)]).load_state_dict(saved.state_dict())


def test_a_graph_refuses_a_scheduler_that_needs_a_metric():
    optimizer = optim.SGD(new_layer().parameters())
    with pytest.raises(AssertionError, match="needs a metric"):
        flow.nn.Graph().add_optimizer(optimizer, lr_sch=schedules.ReduceLROnPlateau(optimizer))


def test_a_graph_runs_an_optimizer_of_the_users_whose_state_exists():
    class Summing(optim.Optimizer):
        def step(self):
            total = self.state[weight]["total"].add_(weight.grad)
            weight.sub_(total * self.param_groups[0]["lr"])

    weight = flow.zeros(2, requires_grad=True)
    optimizer = Summing([weight], {"lr": 1.0})
    optimizer.state[weight]["total"] = flow.zeros(2)
    graph = flow.nn.Graph.trace(lambda x: (weight * x).sum().backward())
    graph.add_optimizer(optimizer)
    for rate in (1.0, 0.5):
        optimizer.param_groups[0]["lr"] = rate
        graph(flow.tensor([1.0, 3.0]))
    assert weight.tolist() == [-1 - 2 * 0.5, -3 - 6 * 0.5]
