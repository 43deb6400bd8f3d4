"""From a text's tokens to batches in which some of them are hidden."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from common.corpus import Tokens

FRAME = 2  # [CLS] and [SEP]
_ASKED = 0.15
# Of the tokens asked for. The rest stay as they are.
_MASKED, _SWAPPED = 0.8, 0.1


class Specials(NamedTuple):
    start: int
    end: int
    mask: int


class Batch(NamedTuple):
    tokens: Tokens  # [batch, sequence]
    places: Tokens  # [batch, count]
    targets: Tokens  # [batch, count]


def batch_at(
    text: Tokens,
    specials: Specials,
    vocabulary: int,
    *,
    step: int,
    batch: int,
    sequence: int,
    seed: int,
) -> Batch:
    """The batch of a step, counted from 0: the text in order, round and round.

    Every sequence is asked for the same number of tokens, so the mean of the micro-batches' losses
    is the loss of the batch, however it is cut.
    """
    length = sequence - FRAME
    starts = np.arange(step * batch, (step + 1) * batch) * length % (len(text) - length + 1)
    tokens = np.empty((batch, sequence), np.int64)
    tokens[:, 0], tokens[:, -1] = specials.start, specials.end
    tokens[:, 1:-1] = text[starts[:, None] + np.arange(length)]

    # Unlike a Generator, a RandomState draws the same in every version of NumPy.
    rng = np.random.RandomState([*divmod(seed, 2**32), step])
    places = 1 + rng.rand(batch, length).argsort()[:, : max(1, round(_ASKED * length))]
    targets = np.take_along_axis(tokens, places, 1)
    fate, others = rng.rand(*places.shape), rng.randint(vocabulary, size=places.shape)
    shown = np.select([fate < _MASKED, fate < _MASKED + _SWAPPED], [specials.mask, others], targets)
    np.put_along_axis(tokens, places, shown, 1)
    return Batch(tokens, places, targets)
