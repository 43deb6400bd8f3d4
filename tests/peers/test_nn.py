"""Every module and initialiser against PyTorch."""

import math
from collections import OrderedDict

import numpy as np
import pytest
import torch

import plait as flow
from support.observations import build, draw, exercise, first_weights
from support.op_cases import DRAWS, FRESH_MODULES, MODULES, _split
from support.op_inputs import make_input


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("case", MODULES)
def test_module_matches(case):
    expression = case.partition(": ")[0]
    assert list(build(flow, expression).state_dict()) == list(build(torch, expression).state_dict())
    # PyTorch's gradient of this one is a float32 constant.
    tolerance = 1e-7 if expression == "Hardsigmoid()" else 1e-10
    for ours, theirs in zip(exercise(flow, case), exercise(torch, case), strict=True):
        a, b = ours.numpy(), theirs.numpy()
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=1e-10)


def assert_same_distribution(a, b):
    a, b = np.sort(a.detach().numpy(), axis=None), np.sort(b.detach().numpy(), axis=None)
    # The largest gap between the two distribution functions. Equal distributions exceed this
    # bound once in a million.
    points = np.concatenate([a, b])
    gap = np.abs(np.searchsorted(a, points, "right") - np.searchsorted(b, points, "right")).max()
    assert len(a) == len(b) and gap <= 2.7 * math.sqrt(2 * len(a))


@pytest.mark.parametrize("expression", FRESH_MODULES)
def test_module_starts_from_the_same_distribution(expression):
    states = [first_weights(fw, expression) for fw in (flow, torch)]
    for ours, theirs in zip(*states, strict=True):
        assert_same_distribution(ours, theirs)


@pytest.mark.parametrize("expression", DRAWS)
def test_random_values_have_the_same_distribution(expression):
    assert_same_distribution(draw(flow, expression), draw(torch, expression))


@pytest.mark.parametrize("fw", [flow, torch])
def test_generator_state_repeats_a_draw(fw):
    fw.manual_seed(7)
    fw.rand(3)
    state, first = fw.get_rng_state(), fw.rand(3)
    fw.set_rng_state(state)
    assert fw.equal(fw.rand(3), first) and fw.initial_seed() == 7


def tree(fw):
    nn = fw.nn
    root, shared = nn.Module(), nn.Linear(2, 2)
    root.layers = nn.ModuleList([shared, nn.BatchNorm1d(2), shared])
    root.named = nn.ModuleDict({"b": nn.Linear(2, 1), "a": nn.ReLU()})
    root.chain = nn.Sequential(
        OrderedDict(first=nn.Linear(2, 2), second=nn.Tanh(), third=nn.PReLU())
    )
    root.values = nn.ParameterList([fw.ones(1), nn.Parameter(fw.ones(2))])
    root.table = nn.ParameterDict({"tied": shared.weight})
    root.register_buffer("scratch", fw.ones(1), persistent=False)
    root.scale = nn.Parameter(fw.ones(1))
    return root


@pytest.mark.parametrize(
    "expression",
    _split("""
    m.named_parameters(); m.named_parameters("p", remove_duplicate=False)
    m.named_parameters(recurse=False); m.named_buffers(); m.named_modules(); m.named_children()
    m.state_dict(prefix="p.").items(); m.chain[1:].named_children(); m.layers[1:].named_children()
    m.layers.append(m.chain).named_parameters()
    (m.layers.insert(1, m.chain), m.layers.named_parameters())[1]
    (m.layers.pop(0), m.named_parameters())[1]
    """),
)
def test_members_have_the_same_names_and_order(expression):
    ours, theirs = ([name for name, _ in eval(expression, {"m": tree(fw)})] for fw in (flow, torch))
    assert ours == theirs


@pytest.mark.parametrize(
    "statement",
    _split("""
    m.scale = fw.ones(1); m.layers = 1; m.scratch = 1; m.missing; m(1); m.layers[3]; m.named["c"]
    m.register_buffer("a.b", None); m.register_parameter("layers", None); m.add_module("z", 1)
    m.train("no"); m.load_state_dict({}); m.load_state_dict([])
    m.load_state_dict({"scale": fw.ones(2)}, strict=False); m.to(fw.int64)
    m.get_submodule("layers.9"); m.get_parameter("scratch"); m.layers.append(1)
    nn.Parameter(fw.ones(1).long()); nn.Dropout(2); nn.GroupNorm(3, 4); nn.Embedding(3, 2, 3)
    nn.BatchNorm2d(2)(fw.ones(2, 2)); nn.Linear(2, 2)(fw.ones(3))
    nn.Linear(2, 2)(fw.ones(2).double()); nn.Conv2d(3, 4, 1, groups=2)
    nn.Conv2d(1, 1, 3, 2, "same"); nn.Conv2d(1, 1, 1, padding_mode="wrap")
    nn.Conv2d(1, 1, 1, padding="most"); nn.init.xavier_normal_(fw.ones(2)); nn.init.eye_(fw.ones(2))
    nn.init.calculate_gain("cube"); nn.init.kaiming_normal_(fw.ones(2, 2), mode="fan")
    """),
)
def test_misuse_raises_the_same_type(statement):
    with pytest.raises(Exception) as theirs:
        exec(statement, {"fw": torch, "nn": torch.nn, "m": tree(torch)})
    with pytest.raises(theirs.type):
        exec(statement, {"fw": flow, "nn": flow.nn, "m": tree(flow)})


def test_hooks_see_and_change_the_same_values():
    def observe(fw):
        seen, layer = [], fw.nn.Tanh()
        layer.register_forward_pre_hook(lambda _, args: args[0] * 2)
        layer.register_forward_hook(lambda _, args, output: output + args[0])
        layer.register_forward_hook(lambda _, args, output: output * 3, prepend=True)
        layer.register_full_backward_hook(lambda _, inner, outer: seen.extend([*inner, *outer]))
        layer.register_full_backward_hook(lambda _, inner, outer: (inner[0] * 5,))
        x = make_input(fw, "x", "float64").requires_grad_()
        output = layer(x)
        output.square().sum().backward()
        return [each.detach().numpy() for each in (output, x.grad, *seen)]

    np.testing.assert_allclose(observe(flow), observe(torch), rtol=1e-12)


def test_pytorchs_weights_load_as_they_are():
    theirs, ours = (fw.nn.BatchNorm1d(2) for fw in (torch, flow))
    theirs(torch.tensor([[1.0, 2.0], [3.0, 8.0]]))
    ours.load_state_dict(theirs.state_dict(keep_vars=True))
    for name, value in theirs.state_dict().items():
        assert ours.state_dict()[name].tolist() == value.tolist()
    copy = flow.tensor(theirs.weight)
    copy[1:] = theirs.bias[1:]
    assert copy.tolist() == [1, 0]
    with pytest.raises(TypeError, match=r"not torch\.Tensor; use plait\.tensor"):
        copy.copy_(torch.ones(2))
