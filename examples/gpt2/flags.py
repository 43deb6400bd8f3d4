"""The flags that the example's scripts share."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

import layouts
from common.console import BadInput
from common.flags import (
    AMOUNT,
    COUNT,
    SIZE,
    Parser,
    add_device,
    add_number,
    add_training,
    all_ranks,
    as_text,
)
from common.step import DTYPES

import plait as flow


def add_shared(
    parser: Parser, *, steps: int, batch: int, sequence: int, lr: float, sample: int
) -> None:
    """Adds the flags for the layout, the training and the sample, with these defaults."""
    group = parser.add_argument_group("layout")
    add = partial(add_number, group)
    group.add_argument(
        "--parallel",
        choices=layouts.MODES,
        default="dp",
        help="split the batch (dp, the default), the weights (tp), the batch and all that is "
        "stored (zero), the batch and the weights (dp+tp), or the layers (pp)",
    )
    add("--tp-size", SIZE, min(2, flow.env.get_world_size()), "ranks that share a model in dp+tp")
    group.add_argument(
        "--graph", action="store_true", help="compile the step into a graph, and run that"
    )
    group.add_argument(
        "--micro-batches",
        type=SIZE,
        metavar="N",
        help="parts of a batch that a graph takes in turn (default: 1, or in pp up to two a rank)",
    )

    add_device(parser)
    add_training(parser, steps=steps, batch=batch, sequence=sequence, lr=lr)

    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        default="float32",
        help="of the products; the weights stay in float32 (default: %(default)s)",
    )
    add_number(parser, "--eval-every", COUNT, 0, "steps between evaluations; 0 for none")

    group = parser.add_argument_group("checkpoint")
    group.add_argument(
        "--checkpoint",
        type=Path,
        metavar="DIR",
        help="where to save the state of the training, and to resume from if it is there",
    )
    add_number(group, "--checkpoint-every", SIZE, 100, "steps between saves; the last is saved too")

    add_sample(parser, length=sample)


def add_sample(parser: Parser, *, length: int, prompt: str | None = None) -> None:
    group = parser.add_argument_group("sample")
    add = partial(add_number, group)
    meaning = f"how the sample starts (default: {prompt or 'as the text does'})"
    group.add_argument("--prompt", type=as_text, default=prompt, help=meaning)
    add("--sample-length", COUNT, length, "tokens to add; 0 for none")
    add("--top-k", SIZE, 40, "draw among this many likeliest tokens; 1 is greedy")
    add("--temperature", AMOUNT, 0.8, "higher is more varied; 0 is greedy")


def layout_of(args: argparse.Namespace) -> layouts.Layout:
    ranks = flow.env.get_world_size()
    if args.parallel == "dp+tp" and ranks % args.tp_size:
        raise BadInput(
            f"--parallel dp+tp cannot put {ranks} ranks in groups of {args.tp_size}; "
            "change --tp-size or the number of ranks"
        )
    if args.micro_batches and not args.graph:
        raise BadInput("--micro-batches needs --graph")
    return layouts.choose(args.parallel, args.tp_size, all_ranks(args).type)
