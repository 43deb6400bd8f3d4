"""The training loop. It is the same for every layout."""

from __future__ import annotations

import argparse
import math

import corpus
from console import BadInput, is_speaker
from layouts import Layout
from model import GPT2

import plait as flow


def describe(model: GPT2, parallel: str) -> str:
    count, ranks = sum(each.numel() for each in model.parameters()), flow.env.get_world_size()
    return f"{count:,} parameters, {parallel} on {ranks} rank{'s' * (ranks > 1)}"


def take_step(
    model: GPT2, optimizer: flow.optim.AdamW, tokens: flow.Tensor, targets: flow.Tensor, clip: float
) -> float:
    """Updates the model, and returns the loss that it had before."""
    loss = model(tokens, targets)
    loss.backward()
    if clip:
        flow.nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    optimizer.zero_grad()
    return float(loss.item())


def train(
    model: GPT2,
    layout: Layout,
    tokens: corpus.Tokens,
    args: argparse.Namespace,
    *,
    digits: int,
    report_every: int = 1,
) -> None:
    """Trains as the flags say, under a progress bar, and prints the losses."""
    from tqdm import tqdm

    model.train()
    optimizer = flow.optim.AdamW(model.parameters(), args.lr, weight_decay=args.weight_decay)
    is_silent = not is_speaker() or not args.steps
    with tqdm(total=args.steps, desc="training", unit="step", disable=is_silent) as bar:
        for step in range(1, args.steps + 1):
            inputs, targets = corpus.batch_at(tokens, step - 1, args.batch, args.sequence)
            loss = take_step(
                model, optimizer, layout.batch_of(inputs), layout.batch_of(targets), args.clip
            )
            if not math.isfinite(loss):
                advice = "try a smaller --lr" if step > 1 else "the weights are damaged"
                raise BadInput(f"the loss is {loss} at step {step}; {advice}")
            bar.update()
            if is_speaker() and (step in (1, args.steps) or step % report_every == 0):
                bar.write(f"step {step} loss {loss:.{digits}f}")
