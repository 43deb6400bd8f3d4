"""Finds a dataset that differs between ranks, by samples that more than one of them reads.

Default generators are seeded by a sample's position, so their draws are the same on all ranks. A
dataset may also draw from a generator of its own. When ranks differ in a field, they therefore read
it again, and it is a fault only if no rank gets a new value.
"""

from __future__ import annotations

import collections
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from plait.utils.data._fingerprints import Fingerprint, fields_that_differ, fingerprint_of

# Two ranks that toss a coin each get one side every time, and not the same, once in 10^10.
_REREADS = 16
_FIRST_SAMPLES = 8
_ONE_IN = 32
FIRST_OF_A_STREAM = 1024

_REMEDY = (
    "With a placement all ranks need the same dataset and sampler: call manual_seed before "
    "random_split, sort lists of files, seed every shuffle, and do not shard the data by rank"
)


class Mismatch(NamedTuple):
    """Two ranks differ in these fields of some rows of a batch, which are named as "3:5"."""

    ranks: Sequence[int]
    rows: str
    fields: Sequence[str]


def name_of(rows: range) -> str:
    return f"{rows.start}:{rows.stop}"


def rows_named(name: str) -> range:
    return range(*map(int, name.split(":")))


def disagreement(ranks: Sequence[int], what: str) -> RuntimeError:
    return RuntimeError(
        f"DataLoader: ranks {ranks[0]} and {ranks[1]} disagree on {what}. {_REMEDY}"
    )


def rows_to_check(seed: int, number: int, total: int, readers: int) -> list[range]:
    """Those of batch `number` that all ranks read: a few at first, then one in 32 of a rank's."""

    def checked_among(samples: int) -> int:
        return min(samples, _FIRST_SAMPLES + samples // (_ONE_IN * readers))

    count = checked_among((number + 1) * total) - checked_among(number * total)
    rows = random.Random(f"{seed} {number}").sample(range(total), count) if count else []
    return [range(row, row + 1) for row in sorted(rows)]


def first_mismatch(checks: dict[int, dict[str, Fingerprint]], varying: set[str]) -> Mismatch | None:
    """Among each rank's fingerprints by rows. The fields in `varying` are known to be random."""
    first: dict[str, tuple[int, Fingerprint]] = {}
    for rank, own in checks.items():
        for rows, fingerprint in own.items():
            other_rank, other = first.setdefault(rows, (rank, fingerprint))
            if fields := fields_that_differ(other, fingerprint) - varying:
                return Mismatch((other_rank, rank), rows, sorted(fields))
    return None


def varying_fields(read: Callable[[], list[Any]], first: Fingerprint, fields: set[str]) -> set[str]:
    """Those of `fields` in which another reading does not have the fingerprint of the first."""
    varying: set[str] = set()
    for _ in range(_REREADS):
        varying |= fields_that_differ(first, fingerprint_of(read())) & fields
        if varying == fields:
            break
    return varying


def varying_fields_of_stream(read: Callable[[], list[Any]], fields: set[str]) -> set[str]:
    """The same for the start of a stream. Samples that only change places do not count."""
    first = [fingerprint_of([each]) for each in read()]
    varying: set[str] = set()
    for _ in range(_REREADS):
        again = [fingerprint_of([each]) for each in read()]
        changed = {f for pair in zip(first, again, strict=False) for f in fields_that_differ(*pair)}
        if any(_is_shuffled(first, again, field) for field in changed & fields):
            return set()
        varying |= changed & fields
        if varying == fields:
            break
    return varying


def _is_shuffled(first: list[Fingerprint], second: list[Fingerprint], field: str) -> bool:
    """Whether most values of the field occur once in each reading, and at another position."""

    def positions(reading: list[Fingerprint]) -> dict[object, int]:
        values = [each.get(field) for each in reading]
        counts = collections.Counter(values)
        return {value: place for place, value in enumerate(values) if counts[value] == 1}

    before, after = positions(first), positions(second)
    moved = sum(after.get(value, place) != place for value, place in before.items())
    return moved >= 2 and 2 * moved >= len(first)
