"""A load needs no second copy of a tensor."""

import re
from pathlib import Path

import pytest

import plait as flow
from checkpoint.states import flip
from plait import checkpoint, nn, safetensors

SIDE = 1024
NBYTES = 4 * SIDE * SIDE


def extra_copies(load):
    """The peak of the allocator beyond what is held before or after, in tensors of SIDE x SIDE."""
    flow.memory.reset_peak()
    before = flow.memory.held()
    kept = load()
    extra = flow.memory.peak() - max(before, flow.memory.held())
    del kept
    return extra / NBYTES


@pytest.mark.parametrize("saved", [flow.float32, flow.bfloat16])
@pytest.mark.parametrize("wanted", [flow.float32, flow.bfloat16])
def test_tensors_are_filled_in_place(tmp_path, saved, wanted):
    source = flow.randint(100, (SIDE, SIDE)).to(saved)
    checkpoint.save(tmp_path / "run", {"x": source})
    flow.save({"x": source}, tmp_path / "file")
    for load in (
        lambda x: checkpoint.load(tmp_path / "run", {"x": x}),
        safetensors.open_file(tmp_path / "file")["x"].load_into,
    ):
        target = flow.zeros(SIDE, SIDE, dtype=wanted).T
        assert extra_copies(lambda: load(target)) < 0.2  # noqa: B023
        assert flow.equal(target.float(), source.float())


def test_a_module_loads_from_an_open_file_unless_it_is_damaged(tmp_path):
    old, new = nn.Linear(SIDE, SIDE), nn.Linear(SIDE, SIDE)
    flow.save(old.state_dict(), path := tmp_path / "file")
    flip(path, -1)
    bias = new.bias.tolist()
    with pytest.raises(ValueError, match="is damaged"):
        new.load_state_dict(safetensors.open_file(path))
    assert new.bias.tolist() == bias
    flip(path, -1)
    assert extra_copies(lambda: new.load_state_dict(safetensors.open_file(path))) < 0.1
    assert flow.equal(new.weight, old.weight) and flow.equal(new.bias, old.bias)


def test_a_file_is_read_straight_to_its_placement(tmp_path):
    flow.save([flow.ones(SIDE, SIDE)] * 2, tmp_path / "file")
    where = flow.placement("cpu", [0])
    assert extra_copies(lambda: flow.load(tmp_path / "file", map_location=where)) < 0.1


def test_an_optimizer_never_holds_its_old_state_beside_the_new(tmp_path):
    def trained(steps):
        optimizer = flow.optim.Adam([weight := nn.Parameter(flow.ones(SIDE, SIDE))])
        for _ in range(steps):
            weight.sum().backward()
            optimizer.step()
        return optimizer

    saved = trained(2)
    checkpoint.save(tmp_path, {"optimizer": saved})
    for load in (
        lambda each: checkpoint.load(tmp_path, {"optimizer": each}),
        lambda each: each.load_state_dict(saved.state_dict()),
    ):
        optimizer = trained(1)
        assert extra_copies(lambda: load(optimizer)) < 0.1  # noqa: B023
        [state], [expected] = optimizer.state.values(), saved.state.values()
        assert flow.equal(state["exp_avg_sq"], expected["exp_avg_sq"]) and state["step"] == 2


def test_few_pages_of_a_file_are_resident_at_once(tmp_path, monkeypatch):
    x = flow.ones(12 * SIDE, SIDE)
    checkpoint.save(tmp_path, {"x": x})
    release, resident = safetensors.StoredTensor.release, []

    def watched(stored):
        maps = Path("/proc/self/smaps").read_text()
        resident.append(int(re.search(r"-0\.safetensors\n.*?^Rss: +(\d+)", maps, re.S | re.M)[1]))
        release(stored)

    monkeypatch.setattr(safetensors.StoredTensor, "release", watched)
    checkpoint.load(tmp_path, {"x": x})
    assert 0 < max(resident) * 1024 < x.nbytes / 3
