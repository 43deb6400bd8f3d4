"""A loader with a placement gives what one rank would."""

import collections
import dataclasses
import json
import random

import numpy as np
import pytest

import plait as flow
from loading.datasets import Noisy, Numbers, Stream, at, be_killed, fail, lists
from plait.sbp import broadcast, split
from plait.utils import data
from plait.utils.data import DataLoader
from support.on_ranks import as_test, scenario

RANK = flow.env.get_rank()
ALL = flow.placement.all("cpu")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Tagged:
    values: object
    tag: str


def on(ranks):
    return flow.placement("cpu", ranks)


# For each: the rows of ten, in batches of nine, that ranks 0 to 3 hold.
LAYOUTS = [
    (on([0, 1, 2, 3]), None, [[0, 1, 2, 9], [3, 4], [5, 6], [7, 8]]),
    (on([3, 1]), split(0), [[], [5, 6, 7, 8], [], [0, 1, 2, 3, 4, 9]]),
    (on([[0, 1], [2, 3]]), None, [[0, 1, 2, 3, 4, 9]] * 2 + [[5, 6, 7, 8]] * 2),
    (on([[0, 1], [2, 3]]), (broadcast, split(0)), [[0, 1, 2, 3, 4, 9], [5, 6, 7, 8]] * 2),
    (on([[2, 0], [1, 3]]), (split(0), split(0)), [[3, 4], [5, 6], [0, 1, 2, 9], [7, 8]]),
    (on([1, 2]), broadcast, [[], list(range(10)), list(range(10)), []]),
]


@scenario(4)
def each_rank_holds_its_rows():
    for placement, sbp, rows in LAYOUTS:
        loader = DataLoader(Numbers(10), 9, placement=placement, sbp=sbp)
        batches = list(loader)
        assert [(each.placement, each.sbp) for each in batches] == [(placement, loader.sbp)] * 2
        assert lists(batches) == [list(range(9)), [9]]
        assert [row for each in batches for row in each.to_local().tolist()] == rows[RANK]
        for batch in batches:
            batch.check_meta_consistency()


@scenario(4)
def a_rank_reads_few_samples_besides_its_own():
    for collate in None, flow.tensor:
        loader = DataLoader(Numbers(1024), 16, collate_fn=collate, placement=ALL)
        assert np.concatenate(lists(loader)).tolist() == list(range(1024))
        assert 256 <= len(loader.dataset.seen) <= 256 + 8 + 256 // 32


def padded(samples):
    """It sorts, pads and draws, all by the whole batch."""
    rows = sorted(samples, key=len)
    longest = len(rows[-1])
    tokens = np.stack([np.pad(row, (0, longest - len(row))) for row in rows])
    return {
        "tokens": flow.tensor(tokens)[flow.randperm(len(rows))],
        "time first": tokens.T,
        "count": flow.tensor(sum(map(len, rows))),
        "longest": longest,
        "names": [str(row) for row in rows],
    }


@scenario(4)
def a_collate_fn_gets_the_whole_batch():
    sentences = [np.arange(1, 2 + n * 5 % 7) for n in range(23)]

    class Sentences(data.IterableDataset):
        def __iter__(self):
            return iter(sentences)

    def run(dataset, placement, sbp=None, **options):
        flow.manual_seed(0)
        loader = DataLoader(dataset, 3, collate_fn=padded, placement=placement, sbp=sbp, **options)
        batches = list(loader)
        assert {(x["tokens"].placement, x["tokens"].sbp) for x in batches} == {
            (placement, loader.sbp)
        }
        return [{k: v.tolist() if flow.is_tensor(v) else v for k, v in x.items()} for x in batches]

    expected = run(sentences, on([0]))
    for first, batch in zip(range(0, 23, 3), expected, strict=True):
        alone = padded(sentences[first : first + 3])
        assert sorted(batch["tokens"]) == sorted(alone["tokens"].tolist())
        assert batch["time first"] == alone["time first"].tolist()
    for placement, sbp, _ in LAYOUTS:
        assert run(sentences, placement, sbp) == run(Sentences(), placement, sbp) == expected
    assert run(sentences, ALL, num_workers=RANK % 3) == expected


@scenario(4)
def order_and_augmentation_are_those_of_one_rank():
    def run(placement, sbp=None, **options):
        flow.manual_seed(RANK)
        flow.rand(RANK)
        loader = DataLoader(Noisy(11), 5, shuffle=True, placement=placement, sbp=sbp, **options)
        epochs = lists(loader) + lists(loader)
        return epochs, flow.rand(2, placement=ALL, sbp=broadcast).tolist()

    foreign_states = random.getstate(), np.random.get_state()[1].tolist()
    expected = run(on([0]))
    samples = np.concatenate(expected[0])
    assert sorted(samples[:11, 0]) == sorted(samples[11:, 0]) == list(range(11))
    assert list(samples[:11, 0]) != list(samples[11:, 0])
    assert len(np.unique(samples[:, 1:])) == 22 * 3
    for placement, sbp, _ in LAYOUTS:
        assert run(placement, sbp) == expected
    assert run(on([2, 1, 0]), num_workers=1 + RANK % 2) == expected

    class InBulk(Numbers):
        def __getitems__(self, indices):
            return list(np.random.rand(len(indices)) + indices)

    def in_bulk(placement):
        flow.manual_seed(0)
        return lists(DataLoader(InBulk(11), 5, placement=placement))

    assert in_bulk(ALL) == in_bulk(on([0]))
    assert foreign_states == (random.getstate(), np.random.get_state()[1].tolist())


@scenario(4)
def unseeded_samplers_agree_and_a_rank_may_load_alone():
    class OwnSampler:
        def __iter__(self):
            return iter(np.random.permutation(9))

    for sampler in OwnSampler(), data.RandomSampler(range(9), generator=flow.Generator()):
        [batch] = lists(DataLoader(Numbers(9), 9, sampler=sampler, placement=ALL))
        assert sorted(batch) == list(range(9))
    if RANK == 1:
        list(DataLoader(Numbers(3), shuffle=True))
    flow.rand(4, placement=ALL, sbp=split(0)).check_meta_consistency()


@scenario(4)
def nests_reach_ranks_that_have_no_rows():
    samples = [{"x": np.full((3, 2), i, np.float32), "pair": Pair(f"n{i}", i)} for i in range(5)]

    def collate(some):
        return Tagged(data.default_collate(some), "train"), None

    with flow.utils.global_view.global_mode(True, ALL, broadcast):
        batches = list(DataLoader(samples, 4, collate_fn=collate, placement=on([2, 0, 1])))
    for (tagged, nothing), rows in zip(batches, [[0, 1, 2, 3], [4]], strict=True):
        x, (names, labels) = tagged.values["x"], tagged.values["pair"]
        assert (tagged.tag, nothing, tagged.values["pair"]._fields) == ("train", None, Pair._fields)
        assert (x.dtype, x.tolist()) == (flow.float32, [[[i, i]] * 3 for i in rows])
        assert (names, labels.tolist()) == (tuple(f"n{i}" for i in rows), rows)


@scenario(4)
def other_axes_streams_and_whole_batches():
    values, mesh = np.arange(15).reshape(5, 3), on([[0, 1], [2, 3]])
    rows = data.TensorDataset(flow.tensor(values), flow.arange(5))
    [[x, y]] = DataLoader(rows, 5, placement=mesh, sbp=(split(0), split(1)))
    assert (x.sbp, x.tolist()) == ((split(0), split(1)), values.tolist())
    assert (y.sbp, y.tolist()) == ((split(0), broadcast), [0, 1, 2, 3, 4])
    [whole] = DataLoader([values], None, placement=ALL)
    assert (whole.sbp, whole.tolist()) == ((split(0),), values.tolist())
    assert lists(DataLoader(Stream(5), 4, placement=on([1, 2, 3]))) == [[0, 1, 2, 3], [4]]
    assert lists(DataLoader(Stream(5), 4, num_workers=2, placement=mesh)) == [[0, 2, 4], [1, 3]]


@scenario(4)
def one_ranks_trouble_is_raised_on_all_and_the_job_goes_on():
    for workers in 0, 1:
        dataset = Numbers(6, at(2, fail(FileNotFoundError("2.png is missing"))))
        batches = iter(DataLoader(dataset, 3, num_workers=workers, placement=on([0, 1, 2])))
        with pytest.raises(FileNotFoundError, match=r"(?s)2\.png is missing.*rank 2"):
            next(batches)
        assert lists(batches) == [[3, 4, 5]]

    ragged = [np.ones(1 + i) for i in range(8)]
    for dataset, options, words in [
        (
            Numbers(8, at(6, be_killed) if RANK == 2 else None),
            {"num_workers": 1},
            "(?s)killed by signal 9.*rank 2",
        ),
        (Numbers(8 + (RANK == 3)), {}, "ranks 0 and 3 disagree"),
        (data.random_split(Numbers(99), [50, 49], flow.Generator())[0], {}, "before random_split"),
        (ragged, {}, r"sizes \(1,\) on rank 0, but .* \(2,\) on rank 1"),
        (Numbers(8), {"collate_fn": lambda _: {"a": object()}}, r"batch\['a'\] is or holds"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=words):
            list(DataLoader(dataset, 4, placement=ALL, **options))


test_scenario = as_test(__file__)

TRAIN = """
    import json, sys
    import plait as flow
    from loading.datasets import Noisy
    from plait.utils.data import DataLoader

    ranks, workers = flow.placement.all("cpu"), int(sys.argv[2])
    loader = DataLoader(Noisy(13), 4, shuffle=True, num_workers=workers, placement=ranks)
    if sys.argv[1] == "resume":
        flow.checkpoint.load("saved", {"loader": loader})
    seen = []
    for epoch in range(loader.epoch, 3):
        for batch in loader:
            seen.append([epoch, flow.nn.functional.dropout(batch).tolist()])
            if sys.argv[1] == "save" and len(seen) == 5:
                flow.checkpoint.save("saved", {"loader": loader})
    if flow.env.get_rank() == 0:
        print(json.dumps(seen))
"""


def test_a_checkpoint_resumes_on_another_rank_count_whatever_was_prefetched(launch):
    whole = json.loads(launch(TRAIN, 3, "save", 2).stdout)
    assert len(whole) == 12
    assert json.loads(launch(TRAIN, 2, "resume", 0).stdout) == whole[5:]
