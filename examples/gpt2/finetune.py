"""Fine-tunes a pretrained GPT-2 on a text, on any number of ranks, and prints a sample."""

from __future__ import annotations

import argparse
from pathlib import Path

import console
import corpus
import flags
import hub
from console import BadInput, say
from pretrained import Pretrained, prepare_output
from sampling import generate
from training import describe, train

import plait as flow

PROMPT_TOKENS = 8


def parse_flags() -> argparse.Namespace:
    parser = flags.new_parser(__doc__)
    parser.add_argument(
        "--model",
        default="distilbert/distilgpt2",
        help="a name on Hugging Face, or a folder (default: %(default)s)",
    )
    parser.add_argument("--text", type=Path, metavar="FILE", help="the text to train on (required)")
    parser.add_argument("--encoding", help="that of the text, if it is not UTF-8, -16 or -32")
    parser.add_argument("--output", type=Path, metavar="DIR", help="where to save the model")
    flags.add_shared(parser, steps=20, batch=4, sequence=64, lr=5e-5, sample=40)
    args = parser.parse_args()
    # argparse would report this first, and so hide a misspelt --text.
    if args.text is None:
        parser.error("--text FILE is required")
    return args


def main() -> None:
    args = parse_flags()
    layout = flags.layout_of(args)
    text = corpus.read_text(args.text, args.encoding)
    source = Pretrained(hub.locate(args.model), args.dropout)
    if args.sequence > source.config.positions:
        raise BadInput(
            f"--sequence {args.sequence} is more than the {source.config.positions} positions "
            f"of {args.model}"
        )
    tokens = source.encode(text)
    corpus.check_length(args.text, tokens, args.sequence)
    prompt = source.encode(args.prompt) if args.prompt else tokens[:PROMPT_TOKENS]
    if args.output:
        prepare_output(args.output)

    model = layout.build(source.config)
    source.load(model)
    flow.manual_seed(args.seed)
    say(f"{args.model}: {describe(model, args.parallel)}; {args.text}: {len(tokens):,} tokens")
    train(model, layout, tokens, args, digits=6)

    if args.output:
        source.save(model, args.output)
        say(f"saved the model in {args.output}")
    if args.sample_length:
        end = source.settings.get("eos_token_id")
        sample = generate(
            model, layout, prompt.tolist(), args.sample_length, args.top_k, args.temperature, end
        )
        say(f"sample:\n{source.decode(sample)}")


if __name__ == "__main__":
    console.run(main)
