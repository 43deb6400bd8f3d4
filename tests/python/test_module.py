"""nn.Module and its containers, in one process."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest

import plait as flow
from plait import nn


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(5, 2), nn.BatchNorm1d(2), nn.Linear(2, 5)
        self.head.weight = self.embed.weight
        self.register_buffer("scratch", flow.ones(1), persistent=False)

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens)))


def values(module):
    return {name: tensor.tolist() for name, tensor in module.state_dict().items()}


def test_a_tied_parameter_is_listed_once_and_saved_under_both_names():
    model = Tied()
    names = [name for name, _ in model.named_parameters()]
    assert names == ["embed.weight", "norm.weight", "norm.bias", "head.bias"]
    assert "head.weight" in model.state_dict() and "scratch" not in model.state_dict()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_duplicates_keep_ties_and_share_nothing(duplicate):
    model = Tied()
    twin = duplicate(model)
    assert values(twin) == values(model) and twin.head.weight is twin.embed.weight
    nn.init.zeros_(twin.head.weight)
    assert model.head.weight.any()


def test_conversions_keep_parameter_objects_and_take_gradients_along():
    model = Tied()
    weight = model.embed.weight
    model(flow.tensor([0, 1, 3])).square().sum().backward()
    grad = weight.grad.tolist()

    assert model.double().to_global(flow.placement("cpu", [0]), flow.sbp.broadcast) is model
    assert model.head.weight is weight and weight.requires_grad
    assert weight.is_global and weight.grad.is_global and model.scratch.is_global
    assert (weight.grad.dtype, model.norm.num_batches_tracked.dtype) == (flow.float64, flow.int64)
    model.to_local()
    assert weight.is_local and weight.grad.tolist() == grad


def test_a_state_dict_that_does_not_fit_changes_nothing():
    model, saved = Tied(), Tied().state_dict()
    before = values(model)
    with pytest.raises(RuntimeError, match=r"head.bias: \(4,\) is saved, \(5,\) is needed"):
        model.load_state_dict({**saved, "head.bias": flow.ones(4)})
    with pytest.raises(RuntimeError, match=r"Unexpected.*extra"):
        model.load_state_dict({**saved, "extra": flow.ones(1)})
    assert values(model) == before
    result = model.load_state_dict({"head.bias": flow.ones(5), "extra": None}, strict=False)
    assert result.unexpected_keys == ["extra"] and "embed.weight" in result.missing_keys
    assert model.head.bias.tolist() == [1] * 5


@pytest.mark.parametrize("dtype", [flow.float32, flow.float64, flow.bfloat16])
def test_a_misaligned_file_loads_without_a_copy_in_between(tmp_path, dtype):
    expected = np.arange(512 * 512, dtype=np.float32).reshape(512, 512) % 200
    path = tmp_path / "weights"
    path.write_bytes(b"\0" + expected.tobytes())
    mapped = np.memmap(path, np.float32, "r", offset=1, shape=expected.shape)
    layer = nn.Linear(512, 512, bias=False, dtype=dtype)

    held = flow._C.memory_held()
    flow.memory.reset_peak()
    tracemalloc.start()
    layer.load_state_dict({"weight": mapped})
    extra = tracemalloc.get_traced_memory()[1] + flow.memory.peak() - held
    tracemalloc.stop()
    assert extra < expected.nbytes / 2
    np.testing.assert_array_equal(layer.weight.numpy(), expected)


def test_hooks_change_arguments_and_results_until_they_are_removed():
    layer = nn.Identity()
    before = layer.register_forward_pre_hook(lambda _, args: args[0] + 1)
    layer.register_forward_hook(lambda _, args, kwargs, output: output * 10, with_kwargs=True)
    assert layer(1) == 20
    before.remove()
    assert layer(1) == 10


def test_a_backward_hook_replaces_the_input_gradient():
    layer, x = nn.ReLU(), flow.tensor([-1.0, 2.0], requires_grad=True)
    layer.register_full_backward_hook(lambda _, inner, outer: (inner[0] + outer[0],))
    (layer(x) * 3).sum().backward()
    assert x.grad.tolist() == [3, 6]


def test_repr_is_the_tree_with_its_settings():
    assert repr(nn.Sequential(nn.Linear(2, 3, bias=False), nn.ModuleList([nn.ReLU()]))) == (
        "Sequential(\n"
        "  (0): Linear(in_features=2, out_features=3, bias=False)\n"
        "  (1): ModuleList(\n"
        "    (0): ReLU(inplace=False)\n"
        "  )\n"
        ")"
    )


def test_a_forgotten_init_is_named():
    class Forgetful(nn.Module):
        def __init__(self):
            self.layer = nn.ReLU()

    with pytest.raises(AttributeError, match=r"super\(\).__init__\(\)"):
        Forgetful()


def test_batch_norm_tracks_the_unbiased_variance_and_evaluates_with_it():
    layer = nn.BatchNorm1d(1, eps=0.25, momentum=0.5)
    np.testing.assert_allclose(
        layer(flow.tensor([[1.0], [5.0]])).numpy().T, [[-2, 2] / np.sqrt(4.25)], rtol=1e-6
    )
    assert (layer.running_mean.item(), layer.running_var.item()) == (1.5, 4.5)
    assert layer.eval()(flow.tensor([[2.5]])).item() == pytest.approx(4.75**-0.5)


def test_cross_entropy_weighs_smooths_and_ignores():
    logits, weight = np.array([[1.0, 2, 4], [0, 1, 0], [3, 1, 2]]), np.array([1.0, 2, 3])
    losses = weight * (np.log(np.exp(logits).sum(1, keepdims=True)) - logits)
    total = 0.7 * (losses[0, 2] + losses[2, 0]) + 0.1 * losses[[0, 2]].sum()
    loss = nn.CrossEntropyLoss(flow.tensor(weight), label_smoothing=0.3)
    assert loss(flow.tensor(logits), flow.tensor([2, -100, 0])).item() == pytest.approx(total / 4)


def test_a_split_that_one_tensor_lacks_converts_none():
    layer = flow.nn.Linear(3, 2)
    with pytest.raises(RuntimeError, match=r"bias has shape \(2,\)"):
        layer.to_global(flow.placement("cpu", [0]), flow.sbp.split(1))
    assert layer.weight.is_local


def test_sizes_may_be_numpy_integers():
    three, one = np.int64(3), np.int64(1)
    layers = nn.Sequential(nn.ZeroPad2d(one), nn.Conv2d(1, 2, three, stride=one, padding=one))
    assert layers(flow.ones(1, 1, 4, 5)).shape == (1, 2, 6, 7)
