"""A loader with no placement: its order, its workers and its state."""

import itertools
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import plait as flow
from loading.datasets import Noisy, Numbers, Stream, at, be_killed, fail, lists, wait_until
from plait.utils import data
from plait.utils.data import DataLoader

# pytest-xdist has threads, which the workers do not use.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
any_workers = pytest.mark.parametrize("workers", [0, 2])


@pytest.fixture(autouse=True)
def no_worker_is_left():
    yield
    assert not multiprocessing.active_children()


@any_workers
def test_batches_come_in_order(workers):
    def loaded(**options):
        loader = DataLoader(Numbers(5), num_workers=workers, **options)
        batches = [each if isinstance(each, int) else each.tolist() for each in loader]
        assert len(batches) == len(loader)
        return batches

    assert loaded(batch_size=2) == [[0, 1], [2, 3], [4]]
    assert loaded(batch_size=2, drop_last=True) == [[0, 1], [2, 3]]
    assert loaded(batch_size=None, sampler=[4, 1]) == [4, 1]
    assert loaded(batch_sampler=[[3], [0, 2]]) == [[3], [0, 2]]
    assert loaded(batch_size=3, collate_fn=sum) == [3, 7]
    assert loaded(sampler=[]) == []


@any_workers
def test_rows_of_tensors_through_subsets(workers):
    values = np.arange(12, dtype=np.float32).reshape(6, 2)
    rows = data.TensorDataset(flow.tensor(values), flow.arange(6).bfloat16())
    subset = data.Subset(data.Subset(rows, [5, 3, 1, 0]), [2, 0, -1])
    for collate in None, lambda samples: data.default_collate(samples):
        [[x, y]] = DataLoader(subset, 4, num_workers=workers, collate_fn=collate)
        assert (x.tolist(), y.tolist()) == (values[[1, 5, 0]].tolist(), [1, 5, 0])
        assert (y.dtype, x.zero_().sum().item()) == (flow.bfloat16, 0)
    assert rows.tensors[0].tolist() == values.tolist()


def test_a_seed_fixes_each_epochs_order_whatever_the_workers():
    def two_epochs(seed, **options):
        flow.manual_seed(seed)
        loader = DataLoader(Numbers(30), 30, shuffle=True, **options)
        return lists(loader) + lists(loader)

    first, second = expected = two_epochs(0)
    assert sorted(first) == sorted(second) == list(range(30))
    assert first != second
    assert expected == two_epochs(0, num_workers=2) != two_epochs(1)
    assert expected == two_epochs(0, num_workers=1, persistent_workers=True)
    assert expected == two_epochs(1, generator=flow.Generator().manual_seed(0))
    assert expected == two_epochs(0, num_workers=1, multiprocessing_context="spawn")


def test_workers_draw_other_numbers_than_each_other_and_than_last_epoch():
    loader = DataLoader(Noisy(2), num_workers=2)
    noise = np.array(lists(loader) + lists(loader))[..., 1:]
    assert len(np.unique(noise)) == noise.size


def test_a_stream_is_read_by_each_worker_in_turn():
    assert lists(DataLoader(Stream(5), 2)) == [[0, 1], [2, 3], [4]]
    assert lists(DataLoader(Stream(2) + Stream(3), 2, drop_last=True)) == [[0, 1], [0, 1]]
    loader = DataLoader(Stream(9), 2, num_workers=2, persistent_workers=True)
    abandoned = iter(loader)
    next(abandoned)
    assert lists(loader) == lists(loader) == [[0, 2], [1, 3], [4, 6], [5, 7], [8]]
    with pytest.raises(RuntimeError, match="newer iterator"):
        next(abandoned)


def test_workers_read_ahead_by_the_prefetch_factor_even_with_large_batches(tmp_path):
    batches = iter(
        DataLoader(
            Numbers(20, lambda index: (tmp_path / str(index)).touch()),
            collate_fn=lambda _: flow.ones(1 << 20),
            num_workers=2,
            prefetch_factor=3,
        )
    )
    wait_until(lambda: len(os.listdir(tmp_path)) >= 6)
    assert sorted(os.listdir(tmp_path)) == [*"012345"]
    assert next(batches).sum().item() == 1 << 20
    wait_until((tmp_path / "6").exists)


class NeedsTwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@any_workers
def test_a_samples_error_comes_with_its_batch_and_the_pass_goes_on(workers):
    odd = RuntimeError if workers else NeedsTwoArguments
    for raised, kind, words in [
        (KeyError("no such key"), KeyError, "no such key"),
        (NeedsTwoArguments(1, 2), odd, "1 and 2"),
        (StopIteration(), RuntimeError, "StopIteration"),
    ]:
        batches = iter(DataLoader(Numbers(3, at(1, fail(raised))), num_workers=workers))
        assert next(batches).tolist() == [0]
        with pytest.raises(kind, match=words) as caught:
            next(batches)
        assert not workers or "worker 1:\nTraceback" in caught.value.__notes__[0]
        assert lists(batches) == [[2]]


@pytest.mark.parametrize(
    ("trouble", "options", "words"),
    [
        (be_killed, {}, r"worker 1 \(pid \d+\) was killed by signal 9"),
        (lambda: sys.exit(3), {}, "worker 1 .* exited with status 3"),
        (lambda: time.sleep(600), {"timeout": 0.2}, "timed out"),
        (tuple, {"worker_init_fn": at(1, fail(OSError("no start")))}, "no start"),
        (tuple, {"collate_fn": lambda _: (each for each in ())}, "cannot pickle"),
    ],
)
def test_a_broken_worker_is_an_error(trouble, options, words):
    with pytest.raises(Exception, match=words):
        list(DataLoader(Numbers(8, at(1, trouble)), num_workers=2, **options))


def test_busy_workers_end_when_their_rank_is_killed():
    program = """
import time
from loading.datasets import *
batches = iter(data.DataLoader(Numbers(9, lambda i: time.sleep(600 * (i > 1))), num_workers=2))
next(batches), next(batches), be_killed()
"""
    # The workers hold the pipes, so this returns only when they have ended.
    job = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[1], capture_output=True,
        timeout=120, check=False,
    )  # fmt: skip
    assert (job.returncode, job.stderr) == (-9, b"")


@any_workers
@pytest.mark.parametrize("seen", [0, 2, 4, 5])
def test_a_state_resumes_at_the_next_unseen_batch(workers, seen):
    def shuffled(seed):
        generator = flow.Generator().manual_seed(seed)
        return DataLoader(Numbers(11), 3, shuffle=True, generator=generator, num_workers=workers)

    def until_epoch_3(loader):
        for _ in range(loader.epoch, 3):
            yield from (batch.tolist() for batch in loader)

    for make in shuffled, lambda _: DataLoader(Stream(11), 3, num_workers=workers):
        saved, resumed = make(0), make(1)
        batches = until_epoch_3(saved)
        list(itertools.islice(batches, seen))
        resumed.load_state_dict(saved.state_dict())
        rest = list(until_epoch_3(resumed))
        assert (len(rest), rest) == (12 - seen, list(batches))


def test_a_state_of_version_1_still_resumes():
    loader = DataLoader(Numbers(8), 3, shuffle=True)
    settings = {"batch_size": 3, "count of samples": 8, "count of streams": None}
    position = {"seed": 3141170271400275378, "batches": 1, "order": 3804676152}
    loader.load_state_dict(
        {"version": 1, "settings": settings, "epoch": 4, "position": position, "generator": []}
    )
    assert (lists(loader), loader.epoch) == ([[4, 3, 1], [7, 2]], 5)
    assert loader.dataset.seen == [4, 3, 1, 7, 2]


def test_a_state_that_does_not_fit_is_refused():
    saved = DataLoader(data.Subset(Numbers(6), [0, 1, 2, 3]), 2)
    next(iter(saved))
    with pytest.raises(ValueError, match="batch_size was 2, but it is 3"):
        DataLoader(saved.dataset, 3).load_state_dict(saved.state_dict())
    with pytest.raises(ValueError, match="version 1"):
        saved.load_state_dict(saved.state_dict() | {"version": 2})
    other = DataLoader(data.Subset(Numbers(6), [5, 1, 2, 3]), 2)
    other.load_state_dict(saved.state_dict())
    with pytest.raises(RuntimeError, match="another order"):
        list(other)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch_size": 0}, "batch_size must be a positive"),
        ({"num_workers": -1}, "num_workers is -1"),
        ({"prefetch_factor": 2}, "need num_workers"),
        ({"shuffle": True, "sampler": [0]}, "excludes shuffle"),
        ({"batch_size": 2, "batch_sampler": [[0]]}, "excludes batch_size"),
        ({"dataset": Stream(2), "shuffle": True}, "own order"),
        ({"dataset": [], "shuffle": True}, "empty"),
        ({"sbp": flow.sbp.broadcast}, "needs a placement"),
        ({"placement": flow.placement.all("cpu"), "sbp": flow.sbp.partial_sum}, "split or broad"),
        (
            {"placement": flow.placement.all("cpu"), "sampler": data.DistributedSampler([0])},
            "excludes a DistributedSampler",
        ),
    ],
)
def test_arguments_that_do_not_fit_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        DataLoader(**{"dataset": Numbers(2)} | options)


def test_a_stream_that_is_no_iterable_dataset_is_told_what_to_do():
    with pytest.raises(TypeError, match=r"a generator has no __len__.*IterableDataset"):
        DataLoader(number for number in range(3))


def test_global_tensors_are_a_dataset_only_without_a_placement():
    here = flow.placement("cpu", [0])
    dataset = data.TensorDataset(flow.arange(3, placement=here, sbp=flow.sbp.broadcast))
    assert [batch.tolist() for (batch,) in DataLoader(dataset, 2)] == [[0, 1], [2]]
    with pytest.raises(ValueError, match="tensors are global"):
        DataLoader(dataset, placement=here)
