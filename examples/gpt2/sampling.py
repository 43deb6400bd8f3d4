"""Greedy and top-k sampling. With one seed, every layout draws the same random numbers."""

from __future__ import annotations

from collections.abc import Sequence

from common.console import BadInput
from layouts import Layout
from model import GPT2

import plait as flow


def next_token(logits: flow.Tensor, top_k: int, temperature: float) -> int:
    if not logits.isfinite().all().item():
        raise BadInput("cannot sample, since the model's output is not finite; try a smaller --lr")
    if top_k == 1 or temperature == 0:
        return int(logits.argmax().item())
    best = logits.topk(min(top_k, len(logits)))
    # With the largest at 0, not even a tiny temperature overflows.
    scores = (best.values - best.values.max()).double() / temperature
    return int(best.indices[flow.multinomial(scores.softmax(0), 1)].item())


def generate(
    model: GPT2,
    layout: Layout,
    prompt: Sequence[int],
    length: int,
    top_k: int,
    temperature: float,
    end: int | None = None,
) -> list[int]:
    """The prompt and up to `length` more tokens. It stops before the token `end`."""
    model.eval()
    tokens = list(prompt)
    with flow.no_grad():
        for _ in range(length):
            features = model.features(layout.copies_of([tokens[-model.config.positions :]]))
            token = next_token(model.logits(features[0, -1]), top_k, temperature)
            if token == end:
                break
            tokens.append(token)
    return tokens
