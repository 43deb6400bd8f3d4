"""The training loop. It is the same for every layout."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial

import resuming
from common import corpus
from common.graph import TrainingStep
from common.progress import progress
from layouts import Layout
from model import GPT2

import plait as flow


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


def _stepper(
    model: GPT2, optimizer: flow.optim.AdamW, layout: Layout, args: argparse.Namespace
) -> Callable[[flow.Tensor, flow.Tensor], float]:
    """`take_step`, or a graph that does the same."""
    if not args.graph:
        return partial(take_step, model, optimizer, clip=args.clip)
    micro_batches = args.micro_batches or layout.micro_batches(args.batch)
    graph = TrainingStep(model, optimizer, args.clip, micro_batches)
    return lambda tokens, targets: float(graph(tokens, targets).mean().item())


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
    model.train()
    optimizer = flow.optim.AdamW(model.parameters(), args.lr, weight_decay=args.weight_decay)
    done = resuming.resume(model, optimizer, args)
    update = _stepper(model, optimizer, layout, args)
    with progress(args.steps, digits=digits, report_every=report_every, done=done) as report:
        for step in range(done + 1, args.steps + 1):
            inputs, targets = corpus.batch_at(tokens, step - 1, args.batch, args.sequence)
            loss = update(layout.batch_of(inputs), layout.batch_of(targets))
            report(step, loss)
            resuming.save_if_due(model, optimizer, step, args)
