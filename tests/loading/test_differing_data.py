"""A dataset that differs between ranks is an error on all of them, and a random one is not."""

import random

import numpy as np
import pytest

import plait as flow
from plait.sbp import broadcast
from plait.utils import data
from plait.utils.data import DataLoader
from support.on_ranks import as_test, scenario

RANK = flow.env.get_rank()
ALL = flow.placement.all("cpu")


class Mapped(data.Dataset):
    def __init__(self, items, transform=lambda item: item):
        self.items, self.transform = items, transform

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.transform(self.items[index])


class InBulk(Mapped):
    def __getitems__(self, indices):
        return [self[each] for each in indices]


class Streamed(data.IterableDataset):
    def __init__(self, items, transform=lambda item: item):
        self.items, self.transform = items, transform

    def __iter__(self):
        return map(self.transform, self.items)


class Reshuffled(Streamed):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(self.items))


def refused(dataset, batch_size=6, field="sample", **options):
    with pytest.raises(RuntimeError, match=f"disagree on what the dataset holds: {field}"):
        list(DataLoader(dataset, batch_size, placement=ALL, **options))


@scenario(3)
def another_order_on_one_rank_is_refused():
    items = list(range(24))[:: -1 if RANK == 2 else 1]
    for kind in Mapped, InBulk, Streamed:
        for options in {}, {"num_workers": 2}, {"collate_fn": flow.tensor}, {"sbp": broadcast}:
            refused(kind(items), **options)
        refused(kind(items, lambda i: np.full(3, i / 2)), None)
        refused(kind(items, lambda i: {"file": f"{i}.png"}), field=r"sample\['file'\]")
    refused(Streamed(range(RANK, 24, 3)))
    refused(Streamed(each for each in items))
    refused(Reshuffled(range(24)))


@scenario(3)
def one_sample_in_memory_is_enough():
    values = np.arange(600, dtype=np.float32).reshape(200, 3)
    values[177, 1] += RANK == 1  # It is one of that rank's rows.
    rows = data.TensorDataset(flow.tensor(values))
    for dataset in values, list(values), rows, data.Subset(rows, range(6, 200)):
        refused(dataset)
    values[177, 1] -= RANK == 1
    values[8, 0] += RANK == 1
    refused(values, collate_fn=np.stack)


@scenario(3)
def a_difference_that_starts_late_is_found():
    items = [i + (i >= 1100) * RANK for i in range(1500)]
    refused(Mapped(items), 50)
    refused(Streamed(items), 50, num_workers=1)


@scenario(3)
def a_random_field_does_not_hide_the_others():
    own = np.random.default_rng()
    items = list(range(24))[:: -1 if RANK else 1]
    for kind in Mapped, Streamed:
        refused(kind(items, lambda i: (own.random(3), i)), field=r"sample\[1\]")


@scenario(3)
def augmentation_and_rounding_are_no_differences():
    own = np.random.default_rng(RANK)
    transforms = [
        lambda i: i + random.random() / 2 + flow.rand(()).item() / 2,
        lambda i: i + own.random(),
        lambda i: i + (own.random() < 0.5) / 2,
        lambda i: i + (own.random() < 0.05) / 2,
        lambda i: (i + 0.25) * (1 + RANK * 1e-7),
    ]
    for transform in transforms:
        for kind, workers in (Mapped, 0), (InBulk, 0), (Streamed, 0), (Mapped, 2), (Streamed, 1):
            loader = DataLoader(kind(range(40), transform), 6, num_workers=workers, placement=ALL)
            assert [int(x) for batch in loader for x in batch.tolist()] == list(range(40))


test_scenario = as_test(__file__)
