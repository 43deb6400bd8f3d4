"""Graphs that share their variables and their chunk across the shapes of their inputs."""

import gc
import threading
import time
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import plait as flow
from plait import nn
from plait.sbp import broadcast, split
from support import graph_training
from support.on_ranks import as_test, scenario


class Forward(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model, self.builds = model, 0

    def build(self, x):
        self.builds += 1
        return self.model(x)


class Regression(graph_training.Step):
    def build(self, x):
        (loss := self.model(x).square().mean()).backward()
        return loss


def network(seed=0):
    flow.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 256), nn.Linear(256, 3))


def rows(count, **layout):
    return flow.tensor(np.random.default_rng(count).normal(size=(count, 4)), **layout).float()


def shared_graphs(model, counts, make=Forward, **layout):
    graphs = [make(model) for _ in counts]
    graphs[0].enable_shared()
    for graph, count in zip(graphs, counts, strict=True):
        if graph is not graphs[0]:
            graph.share_from(graphs[0])
        graph(rows(count, **layout))
    return graphs


def assert_gives(graph, model, x):
    assert_allclose(graph(x).numpy(), model(x).numpy(), 1e-5, 1e-6)


def held():
    gc.collect()
    flow.memory.reset_peak()
    return flow.memory.peak()


def test_shapes_in_build_follow_the_input():
    class Reshaping(Forward):
        def build(self, x):
            y = self.model(x)
            return y.reshape(y.shape[1], y.shape[0]), flow.randn(x.shape[0], 2)

    model = network()
    graphs = shared_graphs(model, [3, 6, 1], Reshaping)
    for graph, count in [*zip(graphs, [3, 6, 1], strict=True)][::-1] * 2:
        y, noise = graph(rows(count))
        assert_allclose(y.numpy(), model(rows(count)).numpy().reshape(3, count), 1e-5, 1e-6)
        assert noise.shape == (count, 2)


def test_a_build_that_makes_other_ops_is_compiled_afresh():
    class Branching(Forward):
        def build(self, x):
            return self.model(x).relu() if len(x) > 4 else self.model(x * 2)

    model = network()
    small, large = shared_graphs(model, [2, 8], Branching)
    assert_gives(small, lambda x: model(x * 2), rows(2))
    assert_gives(large, lambda x: model(x).relu(), rows(8))


def test_the_chunk_is_that_of_the_largest_and_sharers_outlive_the_base():
    model = network()
    before = held()
    base, large, small = shared_graphs(model, [100, 400, 50])
    assert held() - before == large.memory_report().chunk > base.memory_report().chunk
    watched = weakref.ref(base)
    del base, large
    assert held() == before and watched() is None
    assert_gives(small, model, rows(50))
    assert held() - before == small.memory_report().chunk

    automatic = Forward(model)
    del small
    for count in (50, 400, 100):
        assert_gives(automatic, model, rows(count))
    automatic(rows(400))
    assert held() - before == automatic.memory_report().chunk


def test_a_later_shape_needs_no_more_memory_than_it_would_alone():
    def step():
        model = network()
        return Regression(model, flow.optim.Adam(model.parameters()))

    shared = step()
    for count in (64, 65, 1, 700, 256, 3):
        alone = step()
        for graph in (shared, alone):
            graph(rows(count))
        assert shared.memory_report().chunk <= alone.memory_report().chunk


def test_a_sharer_with_a_module_of_its_own_uses_the_weights_of_the_base():
    model, other = network(), network(1)
    untouched = other(rows(5)).numpy()
    (base,) = shared_graphs(model, [3])
    sharer = Forward(other)
    sharer.share_from(base)
    for _ in range(2):
        assert_gives(sharer, model, rows(5))
        model[0].weight.data.mul_(2)
    assert sharer.builds == 1
    assert_array_equal(other(rows(5)).numpy(), untouched)

    misfit = Forward(nn.Sequential(nn.Linear(4, 5)))
    misfit.share_from(base)
    with pytest.raises(RuntimeError, match=r"model.0.weight is .* \(256, 4\)"):
        misfit(rows(2))


def test_a_sharer_of_the_same_class_takes_the_settings_that_it_lacks():
    def step(model):
        return graph_training.Step(model, flow.optim.SGD(model.parameters(), lr=0))

    class Mean(nn.Sequential):
        def forward(self, x):
            return super().forward(x).mean()

    base, same, own = (step(Mean(network())) for _ in range(3))
    base.config.set_gradient_accumulation_steps(2)
    base.config.enable_amp(dtype=flow.bfloat16)
    base.model[0].to(nn.graph.GraphModule).activation_checkpointing = True
    base.enable_shared()
    expected = base(rows(4)).numpy()
    own.config.enable_amp(False)
    other_class = Forward(base.model)
    for graph in (same, own, other_class):
        graph.share_from(base)
    assert_array_equal(same(rows(4)).numpy(), expected, strict=True)
    assert "checkpoint model.0 keeps" in str(same.memory_report())
    for graph in (own, other_class):
        assert_gives(graph, base.model, rows(5))


def test_calls_in_the_wrong_order():
    base, sharer = Forward(network()), Forward(network())
    with pytest.raises(AssertionError, match="enable_shared"):
        sharer.share_from(base)
    base.enable_shared()
    with pytest.raises(AssertionError, match="call or load"):
        sharer.share_from(base)
    with pytest.raises(AssertionError, match="expected a graph"):
        sharer.share_from(network())
    base(rows(2))
    sharer(rows(2))
    for late in (
        sharer.enable_shared,
        sharer.enable_save_runtime_state_dict,
        lambda: sharer.share_from(base),
        lambda: sharer.load_runtime_state_dict({}),
    ):
        with pytest.raises(AssertionError, match="before the graph's first call"):
            late()
    with pytest.raises(AssertionError, match="enable_save_runtime_state_dict"):
        base.runtime_state_dict()
    with pytest.raises(AssertionError, match="call it first"):
        nn.Graph(enable_get_runtime_state_dict=True).runtime_state_dict()
    with pytest.raises(AssertionError, match="at least 2"):
        nn.Graph.with_dynamic_input_shape(size=1)


def test_a_dynamic_graph_keeps_its_first_plan_and_the_latest():
    class Dynamic(Forward):
        @nn.Graph.with_dynamic_input_shape(size=3)
        def __init__(self, model):
            super().__init__(model)

    graph = Dynamic(model := network())
    builds = []
    for count in (1, 2, 3, 2, 4, 1, 2, 3):
        assert_gives(graph, model, rows(count))
        builds.append(graph.builds)
    assert builds == [1, 2, 3, 3, 4, 4, 4, 5]


@pytest.mark.parametrize("has_own_model", [False, True])
@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_sharers_train_as_one(has_own_model, kind):
    def start():
        model = network()
        settings = {"momentum": 0.9, "dampening": 0.5} if kind == "SGD" else {"eps": 1e-3}
        optimizer = getattr(flow.optim, kind)(model.parameters(), lr=0.01, **settings)
        return model, optimizer, flow.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    parts = start()
    base, sharer = Regression(*parts), Regression(*(start() if has_own_model else parts))
    base.enable_shared()
    model, optimizer, scheduler = start()
    for step, count in enumerate([3, 7, 3, 7, 5, 3]):
        if step == 1:
            sharer.share_from(base)
        optimizer.zero_grad()
        (loss := model(rows(count)).square().mean()).backward()
        optimizer.step()
        scheduler.step()
        assert (sharer if count > 3 else base)(rows(count)).item() == pytest.approx(
            loss.item(), 1e-4
        )
    assert base.state_dict()["System-Train-TrainStep"].item() == 6


def test_a_sharer_compiles_on_the_weights_of_a_loaded_graph():
    saved = Forward(model := network())
    saved.enable_save_runtime_state_dict()
    saved(rows(3))
    base, sharer = nn.Graph(), Forward(network(1))
    base.enable_shared()
    base.load_runtime_state_dict(saved.runtime_state_dict())
    sharer.share_from(base)
    del base
    assert_gives(sharer, model, rows(5))


def call_from_threads(graphs, inputs, expected, delays):
    """Each thread has a graph; the last is new, so it compiles while the others run."""
    failures = []

    def work(graph, x, wanted, delay):
        try:
            time.sleep(delay)
            for _ in range(20):
                y = graph(x)
                assert_allclose((y.to_local() if y.is_global else y).numpy(), wanted, 1e-4, 1e-5)
        except BaseException as error:
            failures.append(error)

    jobs = zip(graphs, inputs, expected, delays, strict=True)
    threads = [threading.Thread(target=work, args=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == []


def test_threads():
    model, counts = network(), [30, 200, 70, 300]
    graphs = [*shared_graphs(model, counts[:3]), Forward(model)]
    graphs[3].share_from(graphs[0])
    inputs = [rows(count) for count in counts]
    call_from_threads(graphs, inputs, [model(x).numpy() for x in inputs], [0] * 4)


@scenario(2)
def threads_that_start_in_another_order_on_each_rank():
    counts, ranks = [30, 200, 30, 70], flow.placement.all("cpu")
    layout = {"placement": ranks, "sbp": broadcast}
    expected = [network()(rows(count) * (i + 1)).numpy() for i, count in enumerate(counts)]
    model = flow.shard(network(), ranks, {"0.*": split(0), "2.weight": split(1)})

    class Whole(Forward):
        def build(self, x):
            return self.model(x).to_global(sbp=broadcast)

    base, sharer = shared_graphs(model, counts[:2], Whole, **layout)
    late = Whole(model)
    late.share_from(base)
    inputs = [rows(count, **layout) * (i + 1) for i, count in enumerate(counts)]
    delays = [0, 0.01, 0.02, 0.03][:: 1 if flow.env.get_rank() else -1]
    call_from_threads([base, sharer, base, late], inputs, expected, delays)


test_scenario = as_test(__file__)
