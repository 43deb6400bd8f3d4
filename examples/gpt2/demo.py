"""Trains a small byte-level GPT from nothing on a short story, and prints a sample."""

from __future__ import annotations

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import flags
import numpy as np
from common import console, corpus
from common.console import say
from common.flags import Parser
from common.progress import describe
from model import Config
from sampling import generate
from training import train

import plait as flow

STORY = Path(__file__).with_name("ropewalk.txt")
PROMPT_BYTES = 16


def main() -> None:
    parser = Parser(__doc__)
    flags.add_shared(parser, steps=600, batch=16, sequence=64, lr=2e-3, sample=300)
    args = parser.parse_args()
    layout = flags.layout_of(args)
    text = corpus.read_text(STORY).encode()
    tokens = np.frombuffer(text, np.uint8).astype(np.int64)
    corpus.check_length(STORY, tokens, args.sequence)

    flow.manual_seed(args.seed)
    config = Config(
        256, args.sequence, width=128, hidden=512, layers=2, heads=4, dropout=args.dropout
    )
    model = layout.build(config)
    model.initialize()
    say(f"byte-level GPT: {describe(model, args.parallel)}; {STORY.name}: {len(text):,} bytes")
    train(model, layout, tokens, args, digits=3, report_every=50)

    if args.sample_length:
        prompt = args.prompt.encode() if args.prompt else text[:PROMPT_BYTES]
        sample = generate(model, layout, prompt, args.sample_length, args.top_k, args.temperature)
        say(f"sample:\n{bytes(sample).decode(errors='replace')}")


if __name__ == "__main__":
    console.run(main)
