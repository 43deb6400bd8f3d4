"""Datasets, samplers and collating. tests/peers/test_data.py compares them with PyTorch's."""

import collections
import subprocess
import sys

import numpy as np
import pytest

import plait as flow
from plait.utils import data

Pair = collections.namedtuple("Pair", "left right")


def seeded(seed=0):
    return flow.Generator().manual_seed(seed)


def test_importing_plait_leaves_the_loader_for_its_first_use():
    program = """
import sys, plait
assert not {"plait.utils.data", "multiprocessing", "numpy.random"} & set(sys.modules)
assert "data" in dir(plait.utils) and plait.utils.data.DataLoader
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_datasets_combine():
    rows = data.TensorDataset(flow.arange(6).view(3, 2), flow.arange(3))
    assert [each.tolist() for each in rows[1]] == [[2, 3], 1]
    joined = data.Subset("abcdef", [4, 0]) + data.ConcatDataset([[], "xy", "z"])
    assert [joined[i] for i in range(-5, 5)] == [*"eaxyz"] * 2
    assert data.StackDataset(a="xy", b=[1, 2])[1] == {"a": "y", "b": 2}
    with pytest.raises(IndexError, match="index 5"):
        joined[5]
    with pytest.raises(AssertionError, match=r"\(2,\), \(3,\)"):
        data.TensorDataset(flow.ones(2), flow.ones(3))


def test_random_split_partitions_by_counts_or_fractions():
    parts = data.random_split(range(11), [0.3, 0.3, 0.4], seeded())
    assert [len(each) for each in parts] == [4, 3, 4]
    order = [sample for part in parts for sample in part]
    assert sorted(order) == list(range(11)) != order
    assert list(data.random_split(range(11), [4, 7], seeded())[0]) == order[:4]
    for lengths in [4, 4], [12, -1], [5.5, 5.5]:
        with pytest.raises(ValueError, match="random_split"):
            data.random_split(range(11), lengths)


def test_random_samplers():
    twice = list(data.RandomSampler(range(20), num_samples=45, generator=seeded()))
    assert sorted(twice[:20]) == sorted(twice[20:40]) == list(range(20))
    assert (len(twice), twice[:20] != twice[20:40]) == (45, True)
    drawn = list(data.RandomSampler(range(20), True, generator=seeded()))
    assert len(drawn) == 20 > len(set(drawn))
    assert sorted(data.SubsetRandomSampler([7, 3, 9])) == [3, 7, 9]
    weighted = list(data.WeightedRandomSampler([1, 0, 3], 4000, generator=seeded()))
    assert np.bincount(weighted) / 4000 == pytest.approx([0.25, 0, 0.75], abs=0.03)
    assert sorted(data.WeightedRandomSampler([1, 0, 3], 2, replacement=False)) == [0, 2]


def test_distributed_sampler_pads_or_drops_and_follows_its_epoch():
    def dealt(count, epoch=0, **options):
        samplers = [data.DistributedSampler(range(count), 3, rank, **options) for rank in range(3)]
        for each in samplers:
            each.set_epoch(epoch)
            assert len(each) == len(list(each))
        return [list(each) for each in samplers]

    assert dealt(7, shuffle=False) == [[0, 3, 6], [1, 4, 0], [2, 5, 1]]
    assert dealt(7, shuffle=False, drop_last=True) == [[0, 3], [1, 4], [2, 5]]
    assert (dealt(1), dealt(0)) == ([[0]] * 3, [[]] * 3)
    assert sorted(np.ravel(dealt(30))) == list(range(30))
    assert dealt(30) == dealt(30) != dealt(30, epoch=1)


def test_default_collate_keeps_the_nest_and_the_types():
    def sample(i):
        numbers = (i, i / 2, i > 0, np.float16(i), np.full(2, i, ">i2"), flow.ones(1).bfloat16())
        return collections.OrderedDict(numbers=numbers, pair=Pair(f"n{i}", [i]))

    batch = data.default_collate([sample(0), sample(1)])
    assert (type(batch), type(batch["pair"])) == (collections.OrderedDict, Pair)
    assert [(each.dtype.name, each.tolist()) for each in batch["numbers"]] == [
        ("int64", [0, 1]),
        ("float64", [0, 0.5]),
        ("bool", [False, True]),
        ("float16", [0, 1]),
        ("int16", [[0, 0], [1, 1]]),
        ("bfloat16", [[1], [1]]),
    ]
    assert (batch["pair"].left, batch["pair"].right[0].tolist()) == (("n0", "n1"), [0, 1])


@pytest.mark.parametrize(
    ("batch", "error", "words"),
    [
        ([np.ones(2), np.ones(3)], RuntimeError, r"shape \(2,\), but sample 1 has \(3,\)"),
        ([[1], [1, 2]], RuntimeError, "length 1"),
        ([None], TypeError, "NoneType"),
        ([np.array(["a"])], TypeError, "<U1"),
    ],
)
def test_default_collate_names_what_it_cannot_batch(batch, error, words):
    with pytest.raises(error, match=words):
        data.default_collate(batch)
