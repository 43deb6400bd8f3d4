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
