"""The GPT of the demo trains on the GPU with the losses that it has on the CPU."""

from __future__ import annotations

import contextlib
import io
import re
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
sys.path[:0] = [str(EXAMPLES / "gpt2"), str(EXAMPLES)]

import cases  # noqa: E402
import flags  # noqa: E402
import numpy as np  # noqa: E402
from common.flags import Parser  # noqa: E402
from model import Config  # noqa: E402
from training import train  # noqa: E402

import plait as flow  # noqa: E402

TOLERANCE = 1e-3


@cache
def losses(small: bool, *words: str) -> list[float]:
    """Those that the example prints, which it does on the first rank."""
    parser = Parser(None)
    steps, batch, sequence, width = (4, 4, 8, 16) if small else (20, 16, 64, 128)
    flags.add_shared(parser, steps=steps, batch=batch, sequence=sequence, lr=1e-3, sample=0)
    args = parser.parse_args(words)
    layout = flags.layout_of(args)
    tokens = np.frombuffer((EXAMPLES / "gpt2" / "ropewalk.txt").read_bytes(), np.uint8)
    flow.manual_seed(args.seed)
    model = layout.build(Config(256, sequence, width, 4 * width, 2, 4, args.dropout))
    model.initialize()
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
        train(model, layout, tokens.astype(np.int64), args, digits=7)
    found = [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", printed.getvalue())]
    assert len(found) == (steps if flow.env.get_rank() == 0 else 0)
    return found


def check(small: bool, words: list[str]) -> int:
    on_gpu = losses(small, *words, "--device", "cuda")
    np.testing.assert_allclose(on_gpu, losses(small, *words), TOLERANCE)
    return len(on_gpu)


def all_cases(small: bool) -> Iterator[cases.Case]:
    if flow.env.get_world_size() == 1:
        lines = ["--dropout 0", "--dropout 0.1", "--graph", "--graph --dropout 0.1"]
    else:
        lines = [
            f"--parallel {mode}{graph}"
            for mode in ("dp", "tp", "zero", "pp")
            for graph in ("", " --graph")
        ]
    return ((line, partial(check, small, line.split())) for line in lines)


if __name__ == "__main__":
    options = cases.parser().parse_args()
    cases.run(all_cases(options.small), options)
