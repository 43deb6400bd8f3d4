"""flow.autocast against torch.autocast."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import plait as flow
from python.test_autocast import IN_16_BITS, IN_FLOAT32, values

DTYPES = ["float16", "bfloat16"]


def evaluate(fw, expression, dtype, widens=False):
    x = fw.tensor(values(4, 4))
    h, other = (x.to(getattr(fw, name)) for name in (dtype, *set(DTYPES) - {dtype}))
    names = {"x": x, "h": h.float() if widens else h, "other": other, "flow": fw}
    names |= {"F": fw.nn.functional, "labels": fw.tensor([0, 3, 1, 1])}
    with fw.autocast("cpu", getattr(fw, dtype)):
        result = eval(expression, names)
    return str(result.dtype).split(".")[1], result.float().numpy()


@pytest.mark.parametrize("dtype", DTYPES)
def test_16_bit_results_are_pytorchs(dtype):
    step = torch.finfo(getattr(torch, dtype)).eps
    for expression in IN_16_BITS:
        (our_dtype, ours), (their_dtype, theirs) = (
            evaluate(fw, expression, dtype) for fw in (flow, torch)
        )
        assert our_dtype == their_dtype == dtype, expression
        if "dropout" not in expression:
            assert_allclose(ours, theirs, 2 * step, 2 * step, err_msg=expression)


@pytest.mark.parametrize("dtype", DTYPES)
def test_float32_results_are_pytorchs_on_widened_inputs(dtype):
    """PyTorch widens these inputs itself on a GPU, but only some of them on the CPU."""
    for expression in IN_FLOAT32:
        _, ours = evaluate(flow, expression, dtype)
        _, theirs = evaluate(torch, expression, dtype, widens=True)
        assert_allclose(ours, theirs, 1e-5, 1e-5, err_msg=expression)


def small_gpt(fw, weights, tokens):
    F = fw.nn.functional
    x = F.embedding(tokens[:, :-1], weights["table"])
    for layer in "ab":
        normal = F.layer_norm(x, (64,), weights[f"{layer}.gain"], weights[f"{layer}.shift"])
        heads = F.linear(normal, weights[f"{layer}.qkv"]).unflatten(2, (3, 4, 16))
        mixed = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + F.linear(mixed.transpose(1, 2).flatten(2), weights[f"{layer}.out"])
        hidden = F.linear(F.layer_norm(x, (64,)), weights[f"{layer}.up"], weights[f"{layer}.bias"])
        x = x + F.linear(F.gelu(hidden), weights[f"{layer}.down"])
    logits = F.linear(F.layer_norm(x, (64,)), weights["table"])
    return F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])


def updates(fw, dtype):
    """How far five steps move each weight."""
    shapes = {"gain": (64,), "shift": (64,), "qkv": (192, 64), "out": (64, 64)}
    shapes |= {"up": (256, 64), "bias": (256,), "down": (64, 256)}
    shapes = {f"{layer}.{name}": shape for layer in "ab" for name, shape in shapes.items()}
    start = {
        name: values(*shape, seed=seed) / 10 + ("gain" in name)
        for seed, (name, shape) in enumerate({"table": (100, 64), **shapes}.items())
    }
    weights = {name: fw.tensor(array, requires_grad=True) for name, array in start.items()}
    optimizer = fw.optim.SGD(weights.values(), lr=0.1)
    for tokens in np.random.default_rng(0).integers(100, size=(5, 4, 33)):
        optimizer.zero_grad()
        with fw.autocast("cpu", getattr(fw, dtype or "bfloat16"), enabled=bool(dtype)):
            loss = small_gpt(fw, weights, fw.tensor(tokens))
        assert loss.dtype is fw.float32
        loss.backward()
        optimizer.step()
    return {name: weight.detach().numpy() - start[name] for name, weight in weights.items()}


@pytest.mark.parametrize("dtype", DTYPES)
def test_training_is_as_close_to_float32_as_pytorchs(dtype):
    exact, ours, theirs = updates(torch, None), updates(flow, dtype), updates(torch, dtype)
    for name, update in exact.items():
        our_error, their_error = (np.linalg.norm(each[name] - update) for each in (ours, theirs))
        assert their_error / 2 < our_error < 2 * their_error, name
