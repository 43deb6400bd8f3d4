"""One function, written as for PyTorch, gives the same training eagerly and as a graph's build."""

import contextlib
import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import plait as flow
from plait import nn
from plait.sbp import broadcast, split
from plait.utils.checkpoint import checkpoint
from support.on_ranks import as_test, scenario


def network(seed=0):
    flow.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.0), nn.Linear(8, 2))


def rows(step, count=6):
    return np.random.default_rng(step).normal(size=(count, 4)).astype(np.float32)


def boost_at(step):
    return 1e6 if step in (0, 3) else 1.0


class Loop:
    """Its first and fourth batches overflow in float16."""

    def __init__(self, lay_out=lambda model: None):
        self.model = model = network()
        lay_out(model)
        groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (2, 1)]
        self.optimizer = flow.optim.AdamW(groups, lr=0.01, eps=1e-3)
        self.scheduler = flow.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)
        self.scaler = flow.amp.GradScaler("cpu", 2.0**10, growth_interval=3)

    def step(self, x, boost):
        self.optimizer.zero_grad()
        with flow.autocast("cpu", flow.float16):
            loss = (checkpoint(self.model, x, use_reentrant=False) - 1).square().mean()
        self.scaler.scale(loss * boost).backward()
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        return loss, norm

    def history(self, step, **layout):
        found = []
        for number in range(8):
            loss, norm = step(flow.tensor(rows(number), **layout), boost_at(number))
            norm = np.nan_to_num(norm.item(), nan=-1, posinf=-1)
            rate = self.optimizer.param_groups[0]["lr"]
            found.append([loss.mean().item(), norm, self.scaler.get_scale(), rate])
        steps = {state["step"] for state in self.optimizer.state.values()}
        return np.array(found), steps


def graph_of(loop, is_told):
    graph = nn.Graph.trace(loop.step)
    if is_told:
        graph.model = loop.model
        graph.add_optimizer(loop.optimizer, lr_sch=loop.scheduler)
        graph.set_grad_scaler(loop.scaler)
    return graph


@pytest.mark.parametrize("is_told", [False, True])
def test_the_same_loop_eagerly_and_in_a_graph(is_told):
    eager, loop = Loop(), Loop()
    expected, steps = eager.history(eager.step)
    assert expected[0, 1] == -1 and expected[-1, 1] > 0.5 and steps == {6}
    graph = graph_of(loop, is_told)
    found, own_steps = loop.history(graph)
    assert_allclose(found, expected, 1e-6)
    assert own_steps == steps
    assert "plans=2" in repr(graph)
    assert "checkpoint" in str(graph.memory_report())


@scenario(2)
def the_same_loop_on_each_layout():
    ranks, eager = flow.placement.all("cpu"), Loop()
    expected, _ = eager.history(eager.step)
    tensor_parallel = {"0.*": split(0), "3.weight": split(1)}
    for rules, sbp, zero, micro_batches in [
        ({}, split(0), 0, 1),
        ({}, split(0), 1, 2),
        ({}, split(0), 3, 1),
        (tensor_parallel, broadcast, 0, 4),
    ]:
        loop = Loop(lambda model, rules=rules: flow.shard(model, ranks, rules))
        if not zero and micro_batches == 1:
            assert_allclose(loop.history(loop.step, placement=ranks, sbp=sbp)[0], expected, 2e-3)
            loop = Loop(lambda model: flow.shard(model, ranks))
        graph = graph_of(loop, is_told=False)
        graph.config.enable_zero(zero > 0, stage=zero or 1, shard_min_size=1)
        graph.config.set_gradient_accumulation_steps(micro_batches)
        found, _ = loop.history(graph, placement=ranks, sbp=sbp)
        assert_allclose(found, expected, 2e-3)


def test_a_saved_plan_keeps_the_loop():
    eager, loop = Loop(), Loop()
    graph = graph_of(loop, is_told=False)
    graph.enable_save_runtime_state_dict()
    for number in (0, 1):
        for step in (graph, eager.step):
            step(flow.tensor(rows(number)), boost_at(number))
    loaded = nn.Graph()
    loaded.load_runtime_state_dict(graph.runtime_state_dict())
    for number in range(2, 8):
        inputs = flow.tensor(rows(number)), boost_at(number)
        assert_allclose(loaded(*inputs)[0].item(), eager.step(*inputs)[0].item(), 1e-6)


def test_the_switches_are_the_same_mechanisms():
    eager, loop = Loop(), Loop()

    def build(x, boost):
        loss = (loop.model(x) - 1).square().mean()
        (loss * boost).backward()
        return loss, nn.utils.clip_grad_norm_(loop.model.parameters(), 0.5)

    graph = nn.Graph.trace(build)
    graph.model = loop.model
    graph.add_optimizer(loop.optimizer, lr_sch=loop.scheduler)
    graph.set_grad_scaler(loop.scaler)
    graph.config.enable_amp()
    graph.model.to(nn.graph.GraphModule).activation_checkpointing = True
    assert_allclose(loop.history(graph)[0], eager.history(eager.step)[0], 1e-6)


def test_a_cast_that_the_user_wrote_is_kept():
    graph = nn.Graph.trace(lambda x: (x.half().float(), x.to(flow.half), x @ x))
    graph.config.enable_amp()
    rounded, narrow, product = graph(flow.tensor([1.0001]))
    assert (rounded.item(), narrow.dtype, product.dtype) == (1, flow.float16, flow.float32)


def test_two_optimizers_take_turns_and_work_follows_a_skipped_step():
    def train(compile_it):
        maker, judge, average = network(1), nn.Linear(2, 1), flow.zeros(2, 8)
        first, second = (flow.optim.SGD(m.parameters(), 0.1, momentum=0.5) for m in (judge, maker))
        scaler = flow.amp.GradScaler("cpu", 4.0)

        def step(x, poison):
            first.zero_grad()
            scaler.scale(judge(maker(x).detach()).square().mean() * poison).backward()
            scaler.step(first)
            second.zero_grad()
            scaler.scale((judge(maker(x)) - 1).square().mean()).backward()
            scaler.step(second)
            scaler.update()
            average.lerp_(maker[3].weight.detach(), 0.5)

        step = nn.Graph.trace(step) if compile_it else step
        for number, poison in enumerate([1.0, np.inf, 1.0, 2.0]):
            step(flow.tensor(rows(number)), flow.tensor(poison))
        return [*average.flatten().tolist(), *judge.weight[0].tolist(), scaler.get_scale()]

    assert_allclose(train(True), train(False), 1e-5)


class Signs(flow.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 1.0})

    @flow.no_grad()
    def step(self, closure=None):
        with flow.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.sub_(parameter.grad * group["lr"])
        return loss


@pytest.mark.parametrize("kind", [Signs, lambda groups: flow.optim.SGD(groups, lr=1.0)])
@pytest.mark.parametrize("with_closure", [False, True])
@pytest.mark.parametrize("compile_it", [False, True])
def test_a_group_is_clipped_in_every_step(kind, with_closure, compile_it):
    weight = nn.Parameter(flow.zeros(2))
    optimizer = kind([{"params": [weight], "clip_grad_max_norm": 1.0}])

    def step(x):
        if with_closure:
            return optimizer.step(lambda: (weight @ x).backward())
        (weight @ x).backward()
        return optimizer.step()

    (nn.Graph.trace(step) if compile_it else step)(flow.tensor([30.0, 40.0]))
    assert_allclose(weight.numpy(), [-0.6, -0.8], 1e-5)


def test_a_scaler_by_itself():
    weight = nn.Parameter(flow.zeros(1))
    optimizer = flow.optim.SGD([weight], lr=1)
    scaler = flow.amp.GradScaler("cpu", init_scale=8, backoff_factor=0.25, growth_interval=2)
    seen = []
    for slope in (1.0, np.inf, 1.0, 1.0):
        optimizer.zero_grad()
        scaler.scale((weight * slope).sum()).backward()
        scaler.step(optimizer)
        with pytest.raises(RuntimeError, match="already been called"):
            scaler.unscale_(optimizer)
        scaler.update()
        seen.append((weight.item(), scaler.get_scale()))
    assert seen == [(-1, 8), (-1, 2), (-2, 2), (-3, 4)]
    off = flow.amp.GradScaler(enabled=False)
    assert (off.scale(weight) is weight, off.get_scale()) == (True, 1)


def test_what_only_the_host_can_do_is_refused():
    model = network()
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1)

    def sets_the_rate(x):
        optimizer.param_groups[0]["lr"] = 0.5
        model(x).mean().backward()
        optimizer.step()

    with pytest.raises(RuntimeError, match="changes 'lr' of its SGD"):
        nn.Graph.trace(sets_the_rate)(flow.ones(1, 4))
    with pytest.raises(RuntimeError, match="gradients do not last"):
        nn.Graph.trace(lambda x: model(x).mean().backward())(flow.ones(1, 4))
    assert optimizer.param_groups[0]["lr"] == 0.1


def weights(model):
    return np.concatenate([each.numpy().ravel() for each in model.parameters()])


@pytest.mark.parametrize("is_told", [False, True])
def test_a_step_that_looks_at_the_grad_mode_follows_each_call(is_told):
    def train(compile_it):
        model = network()
        optimizer = flow.optim.SGD(model.parameters(), lr=0.1)

        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            if loss.requires_grad:
                loss.register_hook(lambda grad: grad * 2)
                loss.backward()
                optimizer.step()

        step = nn.Graph.trace(step) if compile_it else step
        if compile_it and is_told:
            step.add_optimizer(optimizer)
        for number in range(4):
            with flow.set_grad_enabled(number % 2 == 1):
                step(flow.tensor(rows(number)))
        return weights(model)

    assert_allclose(train(True), train(False), 1e-5, 1e-6)


def test_a_new_optimizer_and_scaler_take_the_place_of_the_old():
    def train(compile_it):
        model, held, gone = network(), {}, []

        def step(x):
            held["optimizer"].zero_grad()
            held["scaler"].scale(model(x).square().mean()).backward()
            held["scaler"].step(held["optimizer"])
            held["scaler"].update()

        step = nn.Graph.trace(step) if compile_it else step
        for number in range(4):
            held["optimizer"] = flow.optim.Adam(model.parameters(), eps=1e-3)
            held["scaler"] = flow.amp.GradScaler()
            gone.append(weakref.ref(held["optimizer"]))
            step(flow.tensor(rows(number)))
        gc.collect()
        assert [each() for each in gone[:-1]] == [None] * 3
        return weights(model)

    assert_allclose(train(True), train(False), 1e-5, 1e-6)


def test_a_graph_refuses_to_save_what_a_new_one_could_not_load(tmp_path):
    graphs = [graph_of(Loop(), is_told=False) for _ in range(2)]
    graphs[0].enable_save_runtime_state_dict()
    graphs[0](flow.tensor(rows(1)), 1.0)
    with pytest.raises(RuntimeError, match="save the model and that object themselves"):
        graphs[0].state_dict()
    with pytest.raises(RuntimeError, match="save the model and that object themselves"):
        flow.checkpoint.save(tmp_path / "saved", {"graph": graphs[0]})
    with pytest.raises(nn.graph.PlanError, match="add_optimizer"):
        graphs[1].load_runtime_state_dict(graphs[0].runtime_state_dict())


def test_what_would_differ_from_the_eager_loop_is_refused():
    loop, x = Loop(), flow.tensor(rows(1))

    def accumulates(x, is_last):
        loop.model(x).mean().backward()
        if is_last:
            loop.optimizer.step()

    def reads_the_next_rate(x):
        loop.step(x, 1.0)
        return x * loop.scheduler.get_last_lr()[0]

    graph = nn.Graph.trace(accumulates)
    graph.add_optimizer(loop.optimizer)
    graph(x, True)
    with pytest.raises(RuntimeError, match="in some calls only"):
        graph(x, False)
    with pytest.raises(RuntimeError, match="is a parameter that it trains"):
        graph(loop.model[0].weight, True)
    with pytest.raises(RuntimeError, match=r"get_last_lr .* would be out of date"):
        nn.Graph.trace(reads_the_next_rate)(x)


@scenario(2)
def a_data_parallel_model_is_averaged_in_a_graph():
    """The first layer is clipped but not trained, and one rank alone meets a new shape."""
    rank = flow.env.get_rank()

    def make(seed):
        flow.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))

    def train(compile_it, syncs):
        model = nn.parallel.DistributedDataParallel(make(rank) if syncs else network(rank))
        optimizer = flow.optim.SGD(list(model.parameters())[2:], lr=0.1)

        def step(x):
            model.zero_grad()
            with contextlib.nullcontext() if syncs else model.no_sync():
                (model(x) - x[:, :1]).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

        step = nn.Graph.trace(step) if compile_it else step
        for number in range(3):
            step(flow.tensor(rows(2 * number + rank, 6 - number * rank)))
        return model.state_dict()

    for syncs in (True, False):
        expected = train(False, syncs)
        for name, value in train(True, syncs).items():
            assert_allclose(value.numpy(), expected[name].numpy(), 1e-4, 1e-6, err_msg=name)


@scenario(2)
def zero_leaves_whole_what_shares_its_memory():
    layout = {"placement": flow.placement.all("cpu"), "sbp": broadcast}
    base, tied, alone = (flow.ones(8, 8, **layout) for _ in range(3))
    values = {"part": base[:4], "tied": tied, "turned": tied.T, "alone": alone}
    model = nn.ParameterDict({name: nn.Parameter(x) for name, x in values.items()})
    graph = nn.Graph.trace(
        lambda: sum(model[name].sum() for name in ("part", "tied", "alone")).backward()
    )
    graph.model = model
    graph.add_optimizer(flow.optim.SGD(model.parameters(), lr=1))
    graph.config.enable_zero(shard_min_size=1)
    graph()
    assert (base.sum().item(), model["turned"].sum().item()) == (32, 0)
    assert model["alone"].sbp == (split(0),)


test_scenario = as_test(__file__)
