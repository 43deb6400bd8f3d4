"""A graph follows whatever its build depended on, with a bounded number of plans."""

import copy
import dataclasses
import math
import os
import random
import threading
import types
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import plait as flow
from plait import nn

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


class Forward(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model, self.builds = model, 0

    def build(self, *args):
        self.builds += 1
        return self.model(*args)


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


def counts(m, x):
    m.calls += 1


def starts_its_state(m, x):
    m.state = x if m.state is None else m.state + x


def grows_a_cache(m, x):
    m.history.append(x)
    return flow.cat(m.history)


def counts_in_settings(m, x):
    m.settings.unread += 1


def adds_a_layer(m, x):
    m.layer = nn.Linear(1, 1)


class Stateful(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.effect, self.calls, self.state = effect, 0, None
        self.history, self.settings = [], Settings()

    def forward(self, x):
        self.effect(self, x)
        return x


@pytest.mark.parametrize(
    ("effect", "name"),
    [
        (counts, "calls"),
        (starts_its_state, "state"),
        (grows_a_cache, "history"),
        (counts_in_settings, "settings.unread"),
        (adds_a_layer, "layer"),
    ],
)
def test_a_build_that_changes_what_it_reads_is_refused(effect, name):
    model = Stateful(effect)
    with pytest.raises(RuntimeError, match=f"changes model.{name}"):
        Forward(model)(flow.ones(1))
    assert (model.calls, model.state, model.history, model.settings) == (0, None, [], Settings())
    assert not list(model.children())


def test_a_build_may_leave_notes():
    def notes(m, x):
        m.last_shape, m.last = x.shape, x + 1
        m.history.append(len(x))

    graph = Forward(model := Stateful(notes))
    graph(flow.ones(2)), graph(flow.ones(2))
    assert (model.last_shape, model.history, graph.builds) == ((2,), [2], 1)
    with pytest.raises(RuntimeError, match="return it from build"):
        model.last.tolist()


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


def test_a_compile_changes_no_other_threads_answer():
    flow.manual_seed(0)
    shared, own, x = nn.Linear(3, 3), nn.Linear(3, 3), flow.ones(1, 3)
    base, sharer = Forward(shared), Forward(own)
    base.enable_shared()
    base(x)
    sharer.share_from(base)
    expected, wrong, done = own(x).tolist(), [], threading.Event()

    def work():
        while not done.is_set():
            shared.zero_grad()
            shared(x).sum().backward()
            if own(x).tolist() != expected or shared.bias.grad.tolist() != [1, 1, 1]:
                wrong.append(1)

    thread = threading.Thread(target=work)
    thread.start()
    with warnings.catch_warnings(action="ignore"):
        for count in range(2, 150):
            sharer(flow.ones(count, 3))
    was_running = thread.is_alive()
    done.set()
    thread.join()
    assert was_running and not wrong


def test_a_build_that_waits_for_a_thread_or_a_fork_does_not_hang():
    inner, model, found = nn.Graph.trace(lambda x: x * 2), nn.Linear(1, 1), []

    def work():
        found.append(inner(flow.ones(1)).item())
        with pytest.raises(RuntimeError, match="seems to wait for another thread"):
            model(flow.ones(1))
        if (child := os.fork()) == 0:
            os._exit(int(inner(flow.ones(1)).item()))
        found.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    def build(x):
        y = model(x)
        (thread := threading.Thread(target=work)).start()
        thread.join()
        return y

    nn.Graph.trace(build)(flow.ones(1))
    assert found == [2, 2]
