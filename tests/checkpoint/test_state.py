"""State comes back to where it belongs: by name, in any order, and whole or not at all."""

import io
import itertools

import numpy as np
import pytest

import plait as flow
from checkpoint.states import V1, values
from plait import checkpoint, nn, optim
from plait.checkpoint import CheckpointError
from plait.optim import lr_scheduler


def layers(names):
    return nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in names})


def stepped(model, optimizer):
    """Each layer's momentum becomes the code of its name."""
    sum(ord(name) * layer.weight.sum() for name, layer in model.items()).backward()
    optimizer.step()
    return {"optimizer": optimizer, "model": model}


def sgd(params):
    return optim.SGD(params, lr=0.1, momentum=0.9)


def owners(model, optimizer):
    """The name of the layer that each layer's momentum was made for."""
    states = {name: optimizer.state.get(layer.weight) for name, layer in model.items()}
    return {k: v and chr(int(v["momentum_buffer"][0, 0].item())) for k, v in states.items()}


LISTINGS = {
    "plain": lambda model: model.parameters(),
    "named": lambda model: model.named_parameters(),
    "filtered": lambda model: [x for name, x in model.named_parameters() if "weight" in name],
}


def through_a_file(folder, old, new):
    buffer = io.BytesIO()
    flow.save(old["optimizer"].state_dict(), buffer)
    new["optimizer"].load_state_dict(flow.load(io.BytesIO(buffer.getvalue())))


def through_a_checkpoint(folder, old, new):
    checkpoint.save(folder, old)
    checkpoint.load(folder, new)


def without_the_model(folder, old, new):
    through_a_checkpoint(folder, old, {"optimizer": new["optimizer"]})


@pytest.mark.parametrize("listing", LISTINGS.values(), ids=LISTINGS)
@pytest.mark.parametrize("carry", [through_a_file, through_a_checkpoint, without_the_model])
def test_layers_in_another_order_get_their_own_state(tmp_path, listing, carry):
    old, new = layers("abc"), layers("cab")
    optimizer = sgd(listing(new))
    carry(tmp_path, stepped(old, sgd(listing(old))), {"optimizer": optimizer, "model": new})
    assert owners(new, optimizer) == {name: name for name in "abc"}
    assert optimizer.state_dict()["param_groups"][0]["param_names"][0] == "c.weight"


def test_a_checkpoint_knows_parameters_by_their_place_in_the_state(tmp_path):
    def start(names):
        model = layers(names)
        model["tied"] = model["a"]
        return model, sgd(itertools.chain(*(model[name].parameters() for name in names)))

    old, optimizer = start("ab")
    (ord("a") * old["a"].weight.sum() + ord("b") * old["b"].weight.sum()).backward()
    optimizer.step()
    checkpoint.save(tmp_path, {"optimizer": optimizer, "model": old})
    new, optimizer = start("ba")
    checkpoint.load(tmp_path, {"optimizer": optimizer, "model": new})
    assert owners(new, optimizer) == {"a": "a", "b": "b", "tied": "a"}


def test_a_wrapper_or_a_new_name_does_not_lose_the_state():
    old = layers("ab")
    saved = stepped(old, sgd(old.named_parameters()))["optimizer"].state_dict()
    wrapped, renamed = layers("ba"), layers("xy")
    optimizers = sgd(wrapped.named_parameters("module")), sgd(renamed.parameters())
    for each in optimizers:
        each.load_state_dict(saved)
    assert owners(wrapped, optimizers[0]) == {"a": "a", "b": "b"}
    assert owners(renamed, optimizers[1]) == {"x": "a", "y": "b"}


def groups_of(model, *names):
    return [{"params": [(name, model[name].weight) for name in each]} for each in names]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda m: sgd(groups_of(m, "a", "c")), r"\['b'\], but has \['c'\]|without .*c.weight"),
        (lambda m: sgd(groups_of(m, "b", "a")), "'b' in group 1, but has it in group 0"),
        (lambda m: optim.Adam(groups_of(m, "a", "b")), "not saved from a Adam"),
    ],
)
@pytest.mark.parametrize("carry", [through_a_file, through_a_checkpoint, without_the_model])
def test_state_of_other_parameters_is_refused(tmp_path, make, cause, carry):
    old, new = layers("abc"), layers("abc")
    state = stepped(new, make(new))
    before = values(state)
    with pytest.raises(ValueError, match=cause):
        carry(tmp_path, stepped(old, sgd(groups_of(old, "a", "b"))), state)
    assert values(state) == before


def test_without_strict_what_both_have_is_loaded(tmp_path):
    old, new = layers("abc"), layers("dca")
    checkpoint.save(tmp_path, stepped(old, sgd(old.parameters())) | {"step": 5})
    state = {"model": new, "optimizer": sgd(new.parameters()), "epoch": 2, "x": flow.ones(1)}
    added = new["d"].weight.tolist()
    with pytest.raises(CheckpointError, match="strict=False"):
        checkpoint.load(tmp_path, {"model": new})
    checkpoint.load(tmp_path, state, strict=False)
    assert [new[name].weight.tolist() for name in "acd"] == [
        *(old[name].weight.tolist() for name in "ac"),
        added,
    ]
    assert owners(new, state["optimizer"]) == {"a": "a", "c": "c", "d": None}
    assert (state["step"], state["epoch"], state["x"].item()) == (5, 2, 1)
    with pytest.raises(CheckpointError, match="was saved with shape"):
        checkpoint.load(tmp_path, {"model": nn.ModuleDict({"a": nn.Linear(3, 2)})}, strict=False)


@pytest.mark.parametrize("carry", [through_a_file, through_a_checkpoint])
def test_a_subclass_gets_its_state_back_in_its_own_dtypes(tmp_path, carry):
    def start():
        return {"optimizer": optim.Optimizer([flow.ones(2, dtype=flow.bfloat16)], {})}

    old, new = start(), start()
    [parameter] = old["optimizer"].param_groups[0]["params"]
    old["optimizer"].state[parameter] = {
        "master": flow.tensor([1.001, 2.001]),
        "counts": flow.tensor([1001, 3]),
    }
    carry(tmp_path, old, new)
    assert values(new) == values(old)


class Calibrated(nn.Linear):
    def __init__(self, history=()):
        super().__init__(2, 2)
        self.history = list(history)

    def get_extra_state(self):
        return {"history": self.history}

    def set_extra_state(self, state):
        self.history[:] = state.pop("history")
        self.total = self.weight.sum().item()
        if None in self.history:
            raise LookupError("a gap in the history")


def calibrated(*histories):
    return nn.Sequential(*map(Calibrated, histories))


def by_state_dict(folder, old, new):
    new["model"].load_state_dict(old["model"].state_dict())


@pytest.mark.parametrize("carry", [by_state_dict, through_a_checkpoint])
def test_extra_state_comes_back_and_sees_the_loaded_weights(tmp_path, carry):
    old, new = calibrated([1.5, flow.ones(3)], []), calibrated([], [9])
    assert list(old.state_dict())[:3] == ["0.weight", "0.bias", "0._extra_state"]
    carry(tmp_path, {"model": old}, {"model": new})
    assert values(new) == values(old)
    assert new[0].total == old[0].weight.sum().item()


@pytest.mark.parametrize("carry", [by_state_dict, through_a_checkpoint])
def test_refused_extra_state_changes_nothing(tmp_path, carry):
    new = calibrated([1], [2])
    before = values(new)
    with pytest.raises(LookupError, match="a gap"):
        carry(tmp_path, {"model": calibrated([3], [None])}, {"model": new})
    assert values(new) == before


def test_extra_state_that_one_side_lacks_is_a_mismatch(tmp_path):
    for old, new in itertools.permutations([nn.Linear(2, 2), Calibrated()]):
        for carry in (by_state_dict, through_a_checkpoint):
            with pytest.raises(RuntimeError, match="_extra_state"):
                carry(tmp_path, {"model": old}, {"model": new})


def test_a_checkpoint_that_knows_nothing_of_extra_state_loads():
    model = Calibrated([4])
    model.weight, model.bias = nn.Parameter(flow.zeros(2, 3)), None
    checkpoint.load(V1 / "checkpoint", {"model": model})
    assert (model.weight[0, 0].item(), model.history) == (-0.5, [4])


def test_a_stored_checkpoint_with_names_and_extra_state_loads():
    """Saved from the layers "ab" and a `Calibrated([4])`, and never made again."""
    model, extra = layers("ba"), Calibrated()
    optimizer = sgd([each.weight for each in model.values()])
    checkpoint.load(V1 / "named", {"model": model, "optimizer": optimizer, "extra": extra})
    assert (owners(model, optimizer), extra.history) == ({"a": "a", "b": "b"}, [4])


@pytest.mark.parametrize("carry", [by_state_dict, through_a_checkpoint])
def test_a_target_that_cannot_be_written_changes_nothing(tmp_path, carry):
    frozen = np.zeros(2, np.float32)
    frozen.flags.writeable = False
    for last in (flow.from_numpy(frozen), flow.zeros(1).expand(2)):
        old, new = nn.Linear(2, 2), nn.Linear(2, 2)
        old.register_buffer("last", flow.ones(2))
        new.register_buffer("last", last)
        before = values(new)
        with pytest.raises(RuntimeError, match="last"):
            carry(tmp_path, {"model": old}, {"model": new})
        assert values(new) == before


def test_a_bad_state_dict_leaves_an_optimizer_and_its_schedulers_as_they_were():
    model = layers("ab")
    optimizer = stepped(model, sgd(model.parameters()))["optimizer"]
    both = lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(optimizer, n) for n in (1, 2)])
    before, saved, scheduled = values([optimizer, both]), optimizer.state_dict(), both.state_dict()
    saved["param_groups"][0]["lr"] = 7
    saved["state"][0] = {"momentum_buffer": flow.ones(2, 2)}
    for bad in (flow.ones(3), np.full((2, 2), "x")):
        saved["state"][1] = {"momentum_buffer": bad}
        with pytest.raises((TypeError, ValueError), match="momentum_buffer"):
            optimizer.load_state_dict(saved)
    first = scheduled["_schedulers"][0] | {"last_epoch": 9}
    for parts in ([first], [first, None]):
        with pytest.raises((AttributeError, ValueError)):
            both.load_state_dict(scheduled | {"_schedulers": parts})
    assert values([optimizer, both]) == before


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_an_optimizer_and_its_schedulers_load_in_any_order(order):
    def start():
        optimizer = optim.SGD(layers("a").parameters(), lr=64.0)
        warm_up = lr_scheduler.ConstantLR(optimizer, 0.25, 3)
        return optimizer, warm_up, lr_scheduler.ExponentialLR(optimizer, 0.5)

    def rate_after_a_step(optimizer, *schedulers):
        for each in schedulers:
            each.step()
        return optimizer.param_groups[0]["lr"]

    old, new = start(), start()
    assert rate_after_a_step(*old) == 8
    old[0].param_groups[0]["lr"] *= 3
    for number in order:
        new[number].load_state_dict(old[number].state_dict())
    assert [rate_after_a_step(*new) for _ in range(2)] == [12, 24]
