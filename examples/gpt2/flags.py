"""The flags that the demo and the fine-tuning share."""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Callable

import layouts
from console import BadInput, Parser

import plait as flow


def _number(kind: type, wanted: str, fits: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value: float = kind(text)
        except ValueError:
            value = math.nan
        if not fits(value):
            raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}")
        return value

    return parse


def _text(argument: str) -> str:
    """Bytes that are not text arrive as lone surrogates, which no tokenizer takes."""
    return os.fsencode(argument).decode(errors="replace")


_COUNT = _number(int, "a whole number of 0 or more", lambda x: 0 <= x < 2**63)
_SIZE = _number(int, "a whole number of 1 or more", lambda x: 1 <= x < 2**63)
_AMOUNT = _number(float, "a number of 0 or more", lambda x: 0 <= x < math.inf)
_CHANCE = _number(float, "a number from 0 to below 1", lambda x: 0 <= x < 1)


def new_parser(description: str | None) -> Parser:
    return Parser(description=description, allow_abbrev=False)


def add_shared(
    parser: Parser, *, steps: int, batch: int, sequence: int, lr: float, sample: int
) -> None:
    """Adds the flags for the layout, the training and the sample, with these defaults."""
    group = parser.add_argument_group("layout")

    def add(flag: str, kind: Callable[[str], float], default: float, meaning: str) -> None:
        letter = "N" if isinstance(default, int) else "X"
        text = f"{meaning} (default: {default})"
        group.add_argument(flag, type=kind, default=default, metavar=letter, help=text)

    group.add_argument(
        "--parallel",
        choices=layouts.MODES,
        default="dp",
        help="split the batch (dp, the default), the weights (tp), the batch and all that is "
        "stored (zero), or the batch and the weights (dp+tp)",
    )
    add("--tp-size", _SIZE, min(2, flow.env.get_world_size()), "ranks that share a model in dp+tp")

    group = parser.add_argument_group("training")
    add("--steps", _COUNT, steps, "AdamW steps")
    add("--batch", _SIZE, batch, "sequences in a step, on all ranks together")
    add("--sequence", _SIZE, sequence, "tokens in a sequence")
    add("--lr", _AMOUNT, lr, "learning rate")
    add("--weight-decay", _AMOUNT, 0.01, "weight decay, of all parameters")
    add("--clip", _AMOUNT, 1.0, "largest norm of the gradient; 0 for no clipping")
    add("--dropout", _CHANCE, 0.0, "dropout of embeddings, attention and residuals")
    add("--seed", _COUNT, 0, "seed of all that is random")

    group = parser.add_argument_group("sample")
    group.add_argument(
        "--prompt", type=_text, help="how the sample starts (default: as the text does)"
    )
    add("--sample-length", _COUNT, sample, "tokens to add; 0 for no sample")
    add("--top-k", _SIZE, 40, "draw among this many likeliest tokens; 1 is greedy")
    add("--temperature", _AMOUNT, 0.8, "higher is more varied; 0 is greedy")


def layout_of(args: argparse.Namespace) -> layouts.Layout:
    ranks = flow.env.get_world_size()
    if args.parallel == "dp+tp" and ranks % args.tp_size:
        raise BadInput(
            f"--parallel dp+tp cannot put {ranks} ranks in groups of {args.tp_size}; "
            "change --tp-size or the number of ranks"
        )
    return layouts.choose(args.parallel, args.tp_size)
