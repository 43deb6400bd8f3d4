"""A graph follows whatever its build depended on, with a bounded number of plans."""

import collections
import copy
import dataclasses
import functools
import gc
import math
import random
import sys
import types
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import plait as flow
from plait import nn
from support.graph_training import Forward

SHIFT = 0.0


@dataclasses.dataclass
class Settings:
    gain: float = 1.0
    unread: int = 0


class Net(nn.Module):
    floor = -5.0

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.3)])
        self.strength, self.adapter, self.activation = 1.0, None, flow.tanh
        self.settings, self.options = Settings(), {"flip": False}
        self.columns, self.mask = [0, 1, 2], flow.ones(3)
        self.table, self.extra = np.ones(3, np.float32), types.SimpleNamespace(power=1)

    def forward(self, x):
        for layer in self.layers:
            x = self.activation(layer(x))
        x = x * self.strength * self.settings.gain * self.mask * flow.tensor(self.table)
        x = (x.flip(0) if self.options["flip"] else x)[:, self.columns] ** self.extra.power
        x = x if self.adapter is None else x + self.adapter(x)
        return x.clamp(min=self.floor) + getattr(self, "late", 0.0)


def random_change(rng):
    """A function of a model and its hooks' handles, which changes two equal models alike."""
    x, seed = rng.uniform(0.5, 1.5), rng.randrange(1000)
    flag, columns = rng.random() < 0.5, rng.sample(range(3), 3)

    def linear():
        flow.manual_seed(seed)
        return nn.Linear(3, 3)

    def first(m):
        return m.layers[0]

    return rng.choice([
        lambda m, h: m.train(flag),
        lambda m, h: m.layers[seed % len(m.layers)].train(flag),
        lambda m, h: setattr(m, "strength", x),
        lambda m, h: setattr(m, "late", x),
        lambda m, h: setattr(m, "floor", -x),
        lambda m, h: setattr(m.settings, "gain", x),
        lambda m, h: setattr(m, "settings", Settings(x)),
        lambda m, h: m.options.update(flip=flag),
        lambda m, h: m.columns.__setitem__(slice(None), columns),
        lambda m, h: setattr(m, "mask", flow.full((3,), x)),
        lambda m, h: m.mask.mul_(x),
        lambda m, h: m.table.fill(x),
        lambda m, h: setattr(m.extra, "power", 1 + flag),
        lambda m, h: setattr(m, "activation", flow.sin if flag else flow.tanh),
        lambda m, h: setattr(m, "adapter", linear() if flag else None),
        lambda m, h: setattr(m.layers[2], "p", x / 3),
        lambda m, h: m.layers.append(linear()),
        lambda m, h: len(m.layers) > 3 and m.layers.pop(-1),
        lambda m, h: setattr(first(m).weight, "data", linear().weight.data),
        lambda m, h: first(m).bias.requires_grad_(flag),
        lambda m, h: h.append(first(m).register_forward_hook(lambda _, i, y: y * x)),
        lambda m, h: h.append(m.register_forward_pre_hook(lambda _, i: i[0] + x)),
        lambda m, h: h.append(m.layers[1].register_full_backward_hook(lambda _, i, o: (i[0] * x,))),
        lambda m, h: h.append(first(m).weight.register_hook(lambda grad: grad * x)),
        lambda m, h: h.append(first(m).weight.register_post_accumulate_grad_hook(halve)),
        lambda m, h: h and h.pop(seed % len(h)).remove(),
    ])  # fmt: skip


def halve(parameter):
    parameter.grad.mul_(0.5)


@pytest.mark.parametrize("seed", range(8))
def test_random_changes_between_calls(seed):
    def trainer(model):
        optimizer = flow.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)

        def step(x, weight):
            optimizer.zero_grad()
            (loss := (model(x) - x).square().mean() * weight).backward()
            optimizer.step()
            return loss

        return step

    rng = random.Random(seed)
    flow.manual_seed(seed)
    model = Net()
    twin = copy.deepcopy(model)
    ours = Forward(model), nn.Graph.trace(trainer(model))
    theirs, handles = (twin, trainer(twin)), ([], [])
    for number in range(40):
        change = random_change(rng)
        change(model, handles[0]), change(twin, handles[1])
        x, weight = flow.randn(rng.choice([4, 5]), 3), rng.choice([1.0, rng.random()])
        for graph, eager, args in zip(ours, theirs, [(x,), (x, weight)], strict=True):
            flow.manual_seed(number)
            found = graph(*args)
            flow.manual_seed(number)
            assert_allclose(found.numpy(), eager(*args).numpy(), 1e-3, 1e-4, err_msg=str(number))


def test_only_what_was_read_is_guarded_and_both_modes_keep_their_plans():
    graph, x = Forward(model := Net()), flow.ones(2, 3)
    for step in range(6):
        model.train(step % 2 == 0)
        model.count = model.settings.unread = step
        graph(x)
    assert graph.builds == 2


def test_variables_outside_the_modules(monkeypatch):
    scale, counts = 1, []

    class Shifted(nn.Graph):
        factor = 1

        def build(self, x):
            counts.append(1)
            return x * scale * self.factor + SHIFT

    graph, x = Shifted(), flow.ones(1)
    assert [graph(x).item(), graph(x).item(), len(counts)] == [1, 1, 1]
    scale = 2
    assert graph(x).item() == 2
    graph.factor = 3
    assert graph(x).item() == 6
    monkeypatch.setitem(globals(), "SHIFT", 0.5)
    assert graph(x).item() == 6.5
    with flow.autocast("cpu"):
        assert nn.Graph.trace(lambda x: x @ x)(x).dtype is flow.bfloat16


@dataclasses.dataclass
class Batch:
    x: flow.Tensor
    name: str = "batch"


class Holder:
    __slots__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner


def test_tensors_inside_objects_are_inputs():
    class Doubling(Forward):
        def build(self, holder):
            self.builds += 1
            return Batch(holder.inner.x * 2)

    graph, holder = Doubling(nn.Identity()), Holder(Batch(flow.ones(2)))
    assert graph(holder).x.tolist() == [2, 2]
    holder.inner.x = flow.zeros(2)
    assert graph(holder).x.tolist() == [0, 0]
    assert graph(Holder(Batch(flow.full((2,), 3.0)))).x.tolist() == [6, 6]
    assert graph.builds == 1
    with pytest.raises(RuntimeError, match=r"changes its argument 0\.inner\.x"):
        nn.Graph.trace(lambda h: setattr(h.inner, "x", h.inner.x + 1))(holder)


def test_a_changing_float_is_a_run_time_operand():
    class Tempered(nn.Module):
        def forward(self, x, weight):
            return x**weight / self.temperature + min(weight, 2.5) * (1 - weight)

    graph, x = Forward(model := Tempered()), flow.tensor([1.5, 2.0])
    for step in range(1, 100):
        model.temperature, weight = 1 + step / 10, 1.0 + step / 2 % 3
        assert_allclose(graph(x, weight).numpy(), model(x, weight).numpy(), 1e-6)
    assert graph.builds <= 4


def test_a_saved_plan_keeps_its_run_time_float_and_knows_its_mode():
    class Scaled(Forward):
        def build(self, x, weight):
            return self.model(x) * weight

    graph, x = Scaled(model := nn.Dropout(1.0).eval()), flow.ones(1)
    graph.enable_save_runtime_state_dict()
    graph(x, 1.0), graph(x, 2.0)
    bare, holder = nn.Graph(), nn.Graph()
    holder.model = model
    for each in (bare, holder):
        each.load_runtime_state_dict(graph.runtime_state_dict())
        assert each(x, 7.0).item() == 7
    model.train()
    with pytest.raises(RuntimeError, match=r"other values of model\.training"):
        holder(x, 7.0)


@pytest.mark.parametrize("use", [lambda v: math.exp(v), lambda v: float(np.exp(v))])
def test_plans_are_bounded_with_one_warning_that_names_the_argument(use):
    graph, x = nn.Graph.trace(lambda x, heat: x * use(heat)), flow.ones(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(150):
            assert graph(x, step / 100).item() == pytest.approx(math.exp(step / 100))
    assert ["the argument heat" in str(each.message) for each in caught] == [True]
    assert "plans=64" in repr(graph)


class Doubled(flow.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2 + SHIFT

    @staticmethod
    def backward(ctx, grad):
        return grad * (2 + SHIFT)


class Base(nn.Module):
    def forward(self, x):
        return x + SHIFT


class Derived(Base):
    def forward(self, x):
        return super().forward(x) * 2


class OwnCall(nn.Module):
    def __call__(self, x):
        return x + SHIFT


@pytest.mark.parametrize("use", [Doubled.apply, Derived(), OwnCall(), lambda x: Base().forward(x)])
def test_a_global_is_guarded_in_whichever_code_runs(use, monkeypatch):
    graph, x = nn.Graph.trace(lambda x: use(x)), flow.ones(1)
    for shift in (0.0, 1.0, 2.0):
        monkeypatch.setitem(globals(), "SHIFT", shift)
        assert graph(x).item() == use(x).item()


def test_variables_of_the_backward_pass_and_of_the_update(monkeypatch):
    class Plain(flow.optim.Optimizer):
        @flow.no_grad()
        def step(self):
            for each in self.param_groups[0]["params"]:
                each.sub_(each.grad * rate * settings.gain)

    weight, settings, expected = nn.Parameter(flow.zeros(1)), Settings(), 0
    weight.register_hook(lambda grad: grad * factor)
    graph = nn.Graph.trace(lambda: Doubled.apply(weight).sum().backward())
    graph.add_optimizer(Plain([weight], {}))
    for factor, rate, shift, gain in [
        (1, 1, 0, 1),
        (2, 1, 0, 1),
        (2, 3, 0, 1),
        (2, 3, 1, 1),
        (2, 3, 1, 2),
    ]:
        monkeypatch.setitem(globals(), "SHIFT", shift)
        settings.gain = gain
        graph()
        expected -= (2 + shift) * factor * rate * gain
        assert weight.item() == expected


def test_settings_wherever_they_are_kept():
    class Config:
        a = 1

    class Holding(nn.Linear):
        b = 1

        @functools.cached_property
        def c(self):
            return 1

        def forward(self, x, default={"d": 1}):  # noqa: B006
            total = self.config.a + type(self).b + self.c + default["d"] + self.module.e
            total += vars(self)["f"] + self.wrapped["g"] + self.weight.h + optimizer.i
            return self.last(x * (total + self.bias.requires_grad))

    model = Holding(1, 1)
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
    model.config, model.module, model.last = Config, types.ModuleType("config"), nn.ReLU()
    model.module.e = model.f = model.weight.h = optimizer.i = 1
    model.wrapped = collections.UserDict(g=1)
    graph, x = Forward(model), flow.ones(1)
    places = [(Config, "a"), (Holding, "b"), (model, "c"), (model.module, "e"), (model, "f")]
    places += [(model.weight, "h"), (optimizer, "i")]
    for change in [
        lambda: None,
        *(functools.partial(setattr, *place, 2) for place in places),
        lambda: Holding.forward.__defaults__[0].update(d=2),
        lambda: model.wrapped.update(g=2),
        lambda: model.bias.requires_grad_(False),
        lambda: setattr(model.last, "__class__", nn.Tanh),
    ]:
        change()
        assert graph(x).item() == model(x).item()


def test_only_the_keys_that_are_read_are_guarded():
    state, traces = {"step": 0, "sizes": {"k": 2}}, []
    graph = nn.Graph.trace(
        lambda x: traces.append(1) or x * state["sizes"]["k"] + state.get("b", 0)
    )
    for step in range(3):
        state["step"] = state["sizes"][step] = step
        assert graph(flow.ones(1)).item() == 2
    assert len(traces) == 1
    state["b"] = 1
    assert graph(flow.ones(1)).item() == 3


def test_a_changing_float_in_a_variable_or_a_dict_is_a_run_time_operand(monkeypatch):
    def function(x):
        return x * heat + SHIFT * keyed["a"] + sum(whole.values())

    graph, x, keyed, whole = Forward(nn.Identity()), flow.ones(1), {}, {"b": 1}
    graph.model.forward = function
    for heat in (0.5, 1.5, 2.5, 3.5):
        keyed["a"] = whole["a"] = heat * 2
        monkeypatch.setitem(globals(), "SHIFT", -heat)
        assert graph(x).item() == function(x).item()
        assert {type(each) for each in (heat, SHIFT, keyed["a"], whole["a"])} == {float}
    assert graph.builds == 2
    whole["c"] = 1
    assert graph(x).item() == function(x).item()


def test_a_changing_float_in_a_hook_on_a_parameter():
    weight, expected = nn.Parameter(flow.zeros(1)), 0
    weight.register_hook(lambda grad: grad * factor)
    graph = nn.Graph.trace(lambda: weight.sum().backward())
    graph.add_optimizer(flow.optim.SGD([weight], lr=1))
    for factor in (0.5, 1.5, 2.5, 3.5):
        graph()
        assert weight.item() == (expected := expected - factor)
    assert "plans=2" in repr(graph)


def test_a_debugger_still_sees_the_build():
    def build(x):
        return x + 1

    def trace(frame, event, argument):
        called.append(frame.f_code)

    called, earlier = [], sys.gettrace()
    sys.settrace(trace)
    try:
        nn.Graph.trace(build)(flow.ones(1))
        assert sys.gettrace() is trace
    finally:
        sys.settrace(earlier)
    assert build.__code__ in called


def test_a_replaced_module_is_freed_by_the_plans_of_all_shapes():
    graph = Forward(model := nn.Sequential(nn.Linear(1, 1)))
    graph(flow.ones(1, 1)), graph(flow.ones(2, 1))
    old, model[0] = weakref.ref(model[0].weight), nn.Linear(1, 1)
    graph(flow.ones(1, 1))
    gc.collect()
    assert old() is None


def test_a_partial_and_a_slice_are_arguments():
    graph = nn.Graph.trace(lambda x, add, rows: add(x)[rows])
    for value in (1.0, 2.0):
        add = functools.partial(flow.add, flow.full((2,), value))
        assert graph(flow.ones(2), add, slice(1)).tolist() == [1 + value]


@pytest.mark.parametrize(
    "change",
    [
        lambda graph, patch: setattr(graph, "factor", 2),
        lambda graph, patch: patch.setitem(globals(), "SHIFT", 1.0),
        lambda graph, patch: graph.model.register_forward_hook(lambda _, i, y: y * 2),
        lambda graph, patch: graph.model.__setitem__(0, nn.Tanh()),
    ],
)
def test_a_loaded_plan_gives_way_to_a_build_that_means_something_else(change, monkeypatch):
    class Scaled(Forward):
        def build(self, x):
            return super().build(x) * self.factor + SHIFT

    saved, same, other = graphs = [Scaled(nn.Sequential(nn.ReLU())) for _ in range(3)]
    for each in graphs:
        each.factor = 1
    saved.enable_save_runtime_state_dict()
    saved(x := flow.ones(1))
    same.load_runtime_state_dict(saved.runtime_state_dict())
    assert (same(x).item(), same.builds) == (1, 0)
    state = saved.runtime_state_dict()
    change(other, monkeypatch)
    other.load_runtime_state_dict(state)
    assert other(x).item() == other.build(x).item() != 1
