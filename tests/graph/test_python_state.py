"""A Python value that `build` changes is never frozen in silence."""

import copy
import dataclasses
import itertools
import random

import numpy as np
import pytest

import plait as flow
from plait import nn
from support.graph_training import Forward


@dataclasses.dataclass
class Settings:
    gain: float = 1.0
    unread: int = 0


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
    assert copy.deepcopy(model).last_shape == (2,)


class Calling(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        vars(self).update(attributes, function=function)

    def forward(self, x):
        return self.function(self, x)


class Ramp:
    total = 0

    def __call__(self):
        self.total += 1
        return self.total


def with_a_class(m, x):
    Ramp.total += 1
    return x * Ramp.total


def with_a_dict(m, x, state={"n": 0}):  # noqa: B006
    state["n"] += 1
    return x * state["n"]


def with_a_new_tensor(m, x):
    if m.state is None:
        m.state = flow.zeros(())
    m.state += 1
    return x * m.state


def with_a_cache(m, x):
    if m.state is None:
        m.state = flow.ones(1)
    m.count += 1
    return x * m.state * m.count


def with_the_last_input(m, x, last=[]):  # noqa: B006
    last[:] = [x + sum(last)]
    return last[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (with_a_class, "changes Ramp.total"),
        (with_a_dict, r"changes .*\['n'\]"),
        (with_a_new_tensor, "changes model.state"),
        (with_a_cache, "changes model.count"),
        (with_the_last_input, "changes the defaults of with_the_last_input"),
        (lambda m, x: x * m.ramp(), "changes model.ramp.total"),
        (lambda m, x: x * next(m.numbers), "draws from model.numbers"),
        (lambda m, x: x * next(m.stream), "draws from model.stream"),
        (lambda m, x: x if random.random() < 2 else -x, "draws from random.random"),
        (lambda m, x: x * np.random.rand(), "draws from np.random.rand"),
        (lambda m, x: x * m.rng.random(), "draws from model.rng"),
    ],
)
def test_state_that_a_later_call_would_read_is_refused(function, message):
    sources = {"numbers": itertools.count(), "rng": np.random.default_rng(0)}
    sources["stream"] = (n for n in range(9))
    model = Calling(function, state=None, count=0, ramp=Ramp(), **sources)
    graph = Forward(model)
    with pytest.raises(RuntimeError, match=message):
        graph(flow.ones(1))
    assert (model.state, model.count, model.ramp.total, graph.builds) == (None, 0, 0, 0)


def test_draws_after_a_seed_are_the_same_in_every_call():
    def build(x):
        random.seed(0)
        return x * random.randrange(100)

    assert nn.Graph.trace(build)(flow.ones(1)).item() == random.Random(0).randrange(100)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_traces_can_be_counted(micro_batches):
    class Counting(nn.Graph):
        of_class = 0

        def build(self, x):
            nonlocal plain
            plain += 1
            type(self).of_class += 1
            self.own = self.own + 1
            listed[0] += 1
            keyed["n"] += 1
            for name in named:
                named[name] += 1
            return x * 2

    plain, listed, keyed, named, graph = 0, [0], {"n": 0}, {"n": 0}, Counting()
    graph.own = 0
    graph.config.set_gradient_accumulation_steps(micro_batches)
    for _ in range(3):
        graph(flow.ones(2))
    assert [plain, Counting.of_class, graph.own, listed[0], keyed["n"], named["n"]] == [1] * 6


def test_a_count_that_no_step_depends_on_yet_is_warned_of():
    def build(x):
        nonlocal step
        step += 1
        return x if step < 100 else -x

    step, graph = 0, nn.Graph.trace(build)
    with pytest.warns(UserWarning, match="reads and changes step"):
        graph(flow.ones(1))
    assert (graph(flow.ones(1)).item(), step) == (1, 1)


def test_a_flag_for_the_first_call():
    def build(x):
        nonlocal is_first
        y, is_first = x * 2 if is_first else x, False
        return y

    graph = nn.Graph.trace(build)
    for _ in range(2):
        is_first = True
        assert [graph(flow.ones(1)).item() for _ in range(3)] == [2, 1, 1]


def test_a_tensor_in_a_dict_or_a_variable_is_state():
    def build(x):
        nonlocal total
        state["mean"], total = (state["mean"] + x) / 2, total + x

    state, total, graph = {"mean": flow.zeros(1)}, flow.zeros(1), nn.Graph.trace(build)
    graph(flow.ones(1)), graph(flow.ones(1))
    assert (state["mean"].item(), total.item()) == (0.75, 2)


def refills_a_list(m, x):
    m.terms.clear()
    m.terms.append(x.sum())
    return x + sum(m.terms)


def refills_a_dict(m, x):
    m.features.update(a=x * 2)
    return x + m.features["a"]


def lengthens_a_cache(m, x):
    if len(x) > m.length:
        m.length, m.table = len(x), flow.arange(len(x))
    return x * m.table[: len(x)]


def lengthens_a_buffer(m, x):
    if len(x) > len(m.positions):
        m.positions = flow.arange(len(x))
    return x * m.positions[: len(x)]


def caches_by_length(m, x):
    if len(x) not in m.features:
        m.features[len(x)] = flow.arange(len(x))
    return x * m.features[len(x)]


@pytest.mark.parametrize(
    "function",
    [refills_a_list, refills_a_dict, lengthens_a_cache, lengthens_a_buffer, caches_by_length],
)
def test_caches_and_values_that_each_call_makes_anew(function):
    model = Calling(function, terms=[], features={}, length=0, table=None)
    model.register_buffer("positions", flow.arange(1))
    twin, graph = copy.deepcopy(model), Forward(model)
    for number, rows in enumerate([2, 2, 3, 2, 3, 2]):
        x = flow.full((rows,), float(number))
        assert graph(x).tolist() == twin(x).tolist()
    assert graph.builds <= 3
    assert model(x).tolist() == twin(x).tolist()


def test_each_call_leaves_the_flags_that_build_sets():
    graph = Forward(model := Calling(lambda m, x: m.eval() and x))
    for _ in range(2):
        model.train()
        graph(flow.ones(1))
        assert not model.training
    assert graph.builds == 1


def test_what_build_stores_in_an_argument_reaches_the_caller():
    def build(batch, cache):
        batch["x"] = batch["x"].float() + batch.pop("labels")
        cache["keys"].append(batch["x"])
        return flow.cat(cache["keys"]).sum()

    graph, bare = nn.Graph.trace(build), nn.Graph()
    graph.enable_save_runtime_state_dict()
    for each in (graph, bare):
        batch, cache = {"labels": flow.ones(1)}, {"keys": []}
        for total in (2, 4):
            batch["x"] = flow.tensor([1])
            assert each(batch, cache).item() == total
        assert (batch["x"].tolist(), len(cache["keys"])) == ([2.0], 2)
        if each is graph:
            bare.load_runtime_state_dict(graph.runtime_state_dict())
