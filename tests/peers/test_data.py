"""utils.data beside PyTorch's: the same signatures, and the same results where none is random."""

import collections
import inspect
import itertools

import numpy as np
import pytest
import torch

import plait

OURS, THEIRS = plait.utils.data, torch.utils.data
Pair = collections.namedtuple("Pair", "left right")


def plain(value):
    if isinstance(value, plait.Tensor | torch.Tensor):
        return str(value.dtype).partition(".")[2], value.tolist()
    if isinstance(value, dict):
        return type(value), {key: plain(each) for key, each in value.items()}
    return (type(value), [*map(plain, value)]) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("name", sorted(set(OURS.__all__) - {"Sampler", "WorkerInfo"}))
def test_signatures_start_with_pytorchs(name):
    ours, theirs = (list(inspect.signature(getattr(m, name)).parameters) for m in (OURS, THEIRS))
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("options", [{"batch_size": None}, {"batch_size": 2, "num_workers": 2}])
def test_loaders_give_the_same_batches(options):
    samples = [
        {
            "numbers": (i, i / 2, i > 0, np.int8(i), np.full((2, 1), i, np.float16)),
            "nest": Pair([f"n{i}", b"b"], collections.OrderedDict(a=torch.ones(2).bfloat16())),
        }
        for i in range(5)
    ]
    ours, theirs = (plain(list(m.DataLoader(samples, **options))) for m in (OURS, THEIRS))
    assert ours == theirs


def test_distributed_samplers_and_splits_have_the_same_sizes():
    for count, replicas, drop_last in itertools.product(range(1, 9), (1, 3, 5), (False, True)):
        arguments = range(count), replicas, replicas - 1, False, 0, drop_last
        ours, theirs = (list(m.DistributedSampler(*arguments)) for m in (OURS, THEIRS))
        assert ours == theirs
    for count in range(10, 30):
        ours, theirs = (m.random_split(range(count), [0.15, 0.6, 0.25]) for m in (OURS, THEIRS))
        assert [*map(len, ours)] == [*map(len, theirs)]


class Augmented(torch.utils.data.Dataset):
    """As torchvision's transforms do, it draws from PyTorch and gives work to its threads."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.rand(1 << 20).exp()[0]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_workers_draw_other_numbers_from_pytorch_than_each_other_and_than_last_epoch():
    Augmented()[0]
    loader = OURS.DataLoader(Augmented(), num_workers=2, timeout=60)
    assert len({batch.item() for _ in range(2) for batch in loader}) == 8


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_with_a_placement_pytorchs_draws_follow_the_position_and_are_put_back():
    def drawn(workers):
        plait.manual_seed(0)
        options = {"placement": plait.placement.all("cpu"), "timeout": 60 * workers}
        loader = OURS.DataLoader(Augmented(), 2, num_workers=workers, **options)
        return [value for batch in loader for value in batch.tolist()]

    before = torch.get_rng_state()
    assert drawn(0) == drawn(2) and len(set(drawn(0))) == 4
    assert torch.get_rng_state().equal(before)
