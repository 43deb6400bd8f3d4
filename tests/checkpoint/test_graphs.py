"""A graph in a checkpoint, loaded before its first call or after many."""

import numpy as np
import pytest

import plait as flow
from checkpoint.states import shared_folder, values
from plait import checkpoint, nn
from plait.checkpoint import CheckpointError
from plait.nn.graph._runtime.arguments import Call
from support.graph_training import Step, batches, configured, eager_losses
from support.on_ranks import as_test, scenario


class Fit(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.traces = nn.Linear(3, 2), []

    def forward(self, x):
        self.traces.append(x.shape)
        return self.linear(x).square().mean()


def fresh(seed=0, is_scheduled=True):
    flow.manual_seed(seed)
    model = Fit()
    # With dampening, the first step treats the momentum in another way than the later ones.
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, dampening=0.5)
    scheduler = flow.optim.lr_scheduler.StepLR(optimizer, 1, 0.8) if is_scheduled else None
    return Step(model, optimizer, scheduler)


def losses(graph, steps):
    return [graph(flow.randn(4, 3)).item() for _ in range(steps)]


@pytest.fixture
def later_losses(tmp_path):
    """Those that follow a save after 2 steps."""
    graph = fresh()
    losses(graph, 2)
    checkpoint.save(tmp_path, {"graph": graph})
    return losses(graph, 3)


@pytest.mark.parametrize("calls", [0, 1, 5])
def test_it_goes_on_from_the_save_with_the_plan_that_it_has(tmp_path, later_losses, calls):
    graph = fresh(seed=1)
    losses(graph, calls)
    checkpoint.load(tmp_path, {"graph": graph})
    assert losses(graph, 3) == later_losses
    assert len(graph.model.traces) == 1
    assert graph.state_dict()["System-Train-TrainStep"].item() == 5


def test_a_plan_that_has_not_run_keeps_the_loaded_state(tmp_path, later_losses):
    graph = fresh(seed=1)
    graph._plan_for(Call((flow.ones(4, 3),), {}))
    checkpoint.load(tmp_path, {"graph": graph})
    assert losses(graph, 3) == later_losses


def test_a_loaded_plan_without_code_takes_a_checkpoint(tmp_path, later_losses):
    compiled, graph = fresh(seed=1), nn.Graph()
    compiled.enable_save_runtime_state_dict()
    losses(compiled, 1)
    graph.load_runtime_state_dict(compiled.runtime_state_dict())
    checkpoint.load(tmp_path, {"graph": graph})
    assert losses(graph, 3) == later_losses


def test_it_goes_back_to_before_its_first_call(tmp_path):
    graph = fresh()
    checkpoint.save(tmp_path, {"graph": graph})
    first = losses(graph, 3)
    checkpoint.load(tmp_path, {"graph": graph})
    assert losses(graph, 3) == first


def test_a_graph_that_does_not_fit_stays_as_it_was(tmp_path, later_losses):
    graph = fresh(seed=1, is_scheduled=False)
    losses(graph, 1)
    before = values(graph)
    with pytest.raises(CheckpointError, match=r"no place for the saved \['scheduler_0'"):
        checkpoint.load(tmp_path, {"graph": graph})
    assert values(graph) == before


def test_a_state_dict_that_fits_only_some_modules_changes_none():
    graph = nn.Graph()
    graph.first, graph.second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    before, fitting = values(graph), {"weight": flow.full((1, 1), 5.0)}
    with pytest.raises(RuntimeError, match=r"size mismatch for second\.weight"):
        graph.load_state_dict({"first": fitting, "second": {"weight": flow.ones(2)}})
    assert values(graph) == before
    graph.load_state_dict({"first": fitting, "second": fitting})
    assert graph.first.weight.item() == graph.second.weight.item() == 5


def test_a_graph_that_does_not_train_takes_the_weights(tmp_path, later_losses):
    graph = nn.Graph()
    graph.model = Fit()
    graph.build = graph.model.forward
    losses(graph, 1)
    checkpoint.load(tmp_path, {"graph": graph})
    assert losses(graph, 1) == pytest.approx(later_losses[:1], rel=1e-6)


@scenario(4)
def it_resumes_in_other_layouts():
    def run(graph, layout, some):
        return [graph(flow.tensor(batch, **layout)).item() for batch in some]

    expected, (saver, layout) = eager_losses(1)[:, 0], configured({"zero3", "tp"})
    flow.manual_seed(1)
    run(saver, layout, batches()[:2])
    with shared_folder() as folder:
        checkpoint.save(folder, {"graph": saver})
        for options, calls in [({"pp", "dp"}, 0), ({"pp", "zero2"}, 3)]:
            graph, layout = configured(options)
            run(graph, layout, batches()[:calls])
            checkpoint.load(folder, {"graph": graph})
            assert np.allclose(run(graph, layout, batches()[2:5]), expected[2:5], 0, 1e-4)
            assert graph._plan_count == 1


test_scenario = as_test(__file__)
