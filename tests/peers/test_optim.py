"""Every optimizer and schedule, and gradient clipping, against PyTorch."""

import math

import numpy as np
import pytest
import torch

import plait as flow
from support.op_cases import _split
from support.op_inputs import make_input

OPTIMIZERS = _split("""
    SGD(p, 0.1); SGD(p, 0.1, 0.9, 0.2, 0.1); SGD(p, 0.1, 0.9, nesterov=True, maximize=True); Adam(p)
    Adam(p, 0.1, (0.8, 0.9), 1e-3, 0.1); Adam(p, 0.1, (0.8, 0.5), weight_decay=0.1, amsgrad=True)
    AdamW(p); AdamW(p, 0.1, weight_decay=0.3, maximize=True)
    AdamW(p, 0.1, (0.8, 0.5), amsgrad=True); Adagrad(p); Adagrad(p, 0.1, 0.2, 0.1, 0.5, 1e-3)
    RMSprop(p); RMSprop(p, 0.1, 0.9, 1e-3, 0.1, 0.5, True); RMSprop(p, momentum=0.5, maximize=True)
    """)


def make_optimizer(fw, expression, dtype):
    tensors = [fw.nn.Parameter(make_input(fw, name, dtype)) for name in ("x", "v", "s")]
    groups = [{"params": tensors[:2]}, {"params": tensors[2], "lr": 0.03}]
    return tensors, eval(expression, {**vars(fw.optim), "p": groups})


def train(tensors, optimizer, steps):
    x, v, s = tensors
    for step in steps:
        optimizer.zero_grad(set_to_none=step != 3)
        # One parameter sits out some steps.
        ((x * s).sin().sum() + (v.square().sum() if step % 3 else 0)).backward()
        optimizer.step()


def assert_close(ours, theirs, tolerance):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a.numpy(), b.detach().numpy(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float32", 2e-5)])
@pytest.mark.parametrize("expression", OPTIMIZERS)
def test_optimizer_matches(expression, dtype, tolerance):
    ours, theirs = (make_optimizer(fw, expression, dtype) for fw in (flow, torch))
    train(*ours, range(7))
    train(*theirs, range(7))
    assert_close(ours[0], theirs[0], tolerance)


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


@pytest.mark.parametrize(
    "expression",
    _split("""
    StepLR(o, 3, 0.5); MultiStepLR(o, [2, 5, 5]); ExponentialLR(o, 0.9); ConstantLR(o); LinearLR(o)
    LinearLR(o, 1.0, 0.0, 6); PolynomialLR(o, 8, 2.0); CosineAnnealingLR(o, 4, 0.01)
    CosineAnnealingLR(o, 30); CosineAnnealingWarmRestarts(o, 3)
    CosineAnnealingWarmRestarts(o, 2, 2, 0.01); LambdaLR(o, lambda n: n / 4)
    LambdaLR(o, [lambda n: 0.9**n, lambda n: 2]); ChainedScheduler([LinearLR(o), StepLR(o, 4)])
    SequentialLR(o, [LinearLR(o, 0.1, 1, 3), CosineAnnealingLR(o, 6), ConstantLR(o)], [3, 11])
    ReduceLROnPlateau(o, patience=1, cooldown=1, min_lr=1e-3)
    ReduceLROnPlateau(o, "max", 0.5, 0, 0.5, "abs"); (StepLR(o, 2), StepLR(o, 2, 0.5, 3))[1]
    (StepLR(o, 2), CosineAnnealingLR(o, 9, 0, 3))[1]; (StepLR(o, 2), LinearLR(o, last_epoch=1))[1]
    (StepLR(o, 2), ExponentialLR(o, 0.5, 1))[1]
    """),
)
def test_schedule_matches(expression):
    def rates(fw):
        _, optimizer = make_optimizer(fw, "SGD(p, 0.1)", "float32")
        scheduler = eval(expression, {**vars(fw.optim.lr_scheduler), "o": optimizer})
        assert isinstance(optimizer, fw.optim.Optimizer)
        assert isinstance(scheduler, fw.optim.lr_scheduler.LRScheduler)
        seen = []
        for step in range(20):
            seen.append(
                [*scheduler.get_last_lr(), *(group["lr"] for group in optimizer.param_groups)]
            )
            optimizer.step()
            scheduler.step(*([math.cos(step)] if "Plateau" in expression else []))
        return seen

    np.testing.assert_allclose(rates(flow), rates(torch), rtol=1e-12, atol=1e-17)


@pytest.mark.parametrize(
    "expression",
    _split("""
    clip_grad_norm_(p, 1.0); clip_grad_norm_(p, 1e3); clip_grad_norm_(p, 1.0, 1)
    clip_grad_norm_(p, 2, 3.5); clip_grad_norm_(p, 0.5, "inf"); clip_grad_norm_(p, 0.01, "-inf")
    clip_grad_norm_(p[0], 1.0); clip_grad_norm_([], 1.0); clip_grad_value_(p, 0.5)
    """),
)
def test_clipping_matches(expression):
    def clipped(fw):
        tensors, optimizer = make_optimizer(fw, "SGD(p, 0.0)", "float64")
        train(tensors, optimizer, [1])
        norm = eval(expression, {**vars(fw.nn.utils), "p": tensors})
        return [each.grad for each in tensors] + ([] if norm is None else [norm])

    assert_close(clipped(flow), clipped(torch), 1e-12)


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
