"""No option of a graph, and no pass, changes the losses of eager training on one rank."""

import functools
import itertools

from numpy.testing import assert_allclose

import plait as flow
from plait import nn
from plait.nn.graph import GraphModule
from support.graph_training import eager_losses, graph_losses
from support.on_ranks import as_test, scenario

EXACT = ["dp", "tp", "pp", "accumulate", "checkpoint", "zero1", "zero2", "zero3"]
PASSES = flow._C.optional_passes()
expected_losses = functools.cache(eager_losses)


def check(*options, disabled=(), tolerance=1e-4):
    expected = expected_losses(4 if "accumulate" in options else 1)
    assert_allclose(graph_losses(options, disabled), expected, tolerance, err_msg=str(options))


@scenario(4)
def each_option_alone_and_every_pair():
    check()
    for option in EXACT:
        check(option)
    for first, second in itertools.combinations(EXACT, 2):
        if not first.startswith("zero"):
            check(first, second)


@scenario(4)
def each_pass_switched_off():
    for name in PASSES:
        check("pp", "zero2", "accumulate", "checkpoint", disabled=[name])


@scenario(4)
def mixed_precision_with_each_option():
    for dtype in ("float16", "bfloat16"):
        check(dtype, tolerance=0.02)
    for option in EXACT:
        check("float16", option, tolerance=0.02)


@scenario(4)
def four_stages_that_set_stage_links():
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(4)))
    stages = [flow.placement("cpu", [rank]) for rank in (3, 1, 2, 0)]
    graph = nn.Graph.trace(model.forward)
    graph.model = model
    graph.config.set_gradient_accumulation_steps(3)
    expected = x = flow.randn(6, 3, placement=stages[0], sbp=flow.sbp.broadcast)
    for number, (layer, stage) in enumerate(zip(graph.model, stages, strict=True)):
        flow.shard(layer, stage).to(GraphModule).set_stage(number, stage)
        expected = layer(expected.to_global(stage))
    assert_allclose(graph(x).numpy(), expected.numpy(), atol=1e-6)


@scenario(8)
def data_tensor_and_pipeline_parallelism_together():
    check("dp", "tp", "pp", "accumulate")
    check("dp", "tp", "pp", "accumulate", "checkpoint", "zero3")


def test_the_checks_of_debug_mode_change_nothing(launch):
    script = "from graph.test_options import check; check('pp', 'accumulate', 'checkpoint')"
    launch(script, 2, env={"PLAIT_DEBUG": "1"})


test_scenario = as_test(__file__)


def test_mixed_precision_reduces_gradients_once_a_step(launch):
    launch("""
        import plait as flow
        from plait import nn

        ranks = flow.placement.all("cpu")
        model = flow.shard(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), ranks)
        for parameter in model.parameters():
            nn.init.ones_(parameter)
        graph = nn.Graph.trace(lambda x: model(x).sum().backward())
        graph.add_optimizer(flow.optim.SGD(model.parameters(), lr=1))
        graph.config.enable_amp(dtype=flow.bfloat16)
        graph.config.set_gradient_accumulation_steps(4)
        x = flow.ones(8, 4, placement=ranks, sbp=flow.sbp.split(0))
        with flow.comm.trace() as trace:
            graph(x)
        assert [each.nbytes for each in trace.events if each.kind == "all_reduce"] == [25 * 4]
        # The loss is a sum over 8 rows, and the last layer's inputs are 5.
        assert model[1].weight.tolist() == [[1 - 8 * 5] * 4]
    """)
