"""Every optimizer and schedule, and gradient clipping, against PyTorch."""

import numpy as np
import pytest
import torch

import plait as flow
from support.observations import clipped, make_optimizer, optimized, rates, train
from support.op_cases import CLIPPINGS, OPTIMIZERS, SCHEDULES, _split


def assert_close(ours, theirs, tolerance):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a.numpy(), b.detach().numpy(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float32", 2e-5)])
@pytest.mark.parametrize("expression", OPTIMIZERS)
def test_optimizer_matches(expression, dtype, tolerance):
    assert_close(*(optimized(fw, expression, dtype) for fw in (flow, torch)), tolerance)


@pytest.mark.parametrize("expression", OPTIMIZERS)
def test_optimizer_goes_on_from_a_pytorch_state(expression):
    ours, theirs = (make_optimizer(fw, expression, "float64") for fw in (flow, torch))
    train(*theirs, range(4))
    saved = theirs[1].state_dict()
    saved["state"] = {
        n: {k: x.numpy() for k, x in state.items()} for n, state in saved["state"].items()
    }
    ours[1].load_state_dict(saved)
    for parameter, value in zip(ours[0], theirs[0], strict=True):
        parameter.data.copy_(flow.tensor(value.detach().numpy()))
    train(*ours, range(4, 7))
    train(*theirs, range(4, 7))
    assert_close(ours[0], theirs[0], 1e-11)


@pytest.mark.parametrize("expression", SCHEDULES)
def test_schedule_matches(expression):
    ours, theirs = (rates(fw, expression) for fw in (flow, torch))
    np.testing.assert_allclose(ours, theirs, rtol=1e-12, atol=1e-17)


@pytest.mark.parametrize("expression", CLIPPINGS)
def test_clipping_matches(expression):
    assert_close(clipped(flow, expression), clipped(torch, expression), 1e-12)


@pytest.mark.parametrize(
    "statement",
    _split("""
    SGD([]); SGD(p[0]); SGD([1]); SGD([p[0] * 2]); SGD(p, -1); SGD(p, nesterov=True)
    Adam(p, betas=(1.0, 0.5)); AdamW(p, eps=-1); Adagrad(p, lr_decay=-1); RMSprop(p, alpha=-1)
    SGD([{"params": p}, {"params": p[0]}]); SGD([{"params": set(p)}]); o.add_param_group(p)
    SGD(p).load_state_dict(o.state_dict()); StepLR(p, 1); StepLR(o, 1, last_epoch=2); LinearLR(o, 0)
    LambdaLR(o, [abs]); SequentialLR(o, [StepLR(o, 1)], [1]); ReduceLROnPlateau(o, factor=1)
    CosineAnnealingWarmRestarts(o, 0); ChainedScheduler([])
    """),
)
def test_misuse_raises_the_same_type(statement):
    def attempt(fw):
        tensors, optimizer = make_optimizer(fw, "SGD(p)", "float32")
        exec(
            statement,
            {**vars(fw.optim), **vars(fw.optim.lr_scheduler), "p": tensors, "o": optimizer},
        )

    with pytest.raises(Exception) as theirs:
        attempt(torch)
    with pytest.raises(theirs.type):
        attempt(flow)
