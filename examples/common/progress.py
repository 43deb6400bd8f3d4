"""What a training run shows: a bar, the losses, and an end to it if they are not finite."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator

import plait as flow
from common.console import BadInput, is_speaker


def describe(model: flow.nn.Module, parallel: str) -> str:
    count, ranks = sum(each.numel() for each in model.parameters()), flow.env.get_world_size()
    return f"{count:,} parameters, {parallel} on {ranks} rank{'s' * (ranks > 1)}"


@contextlib.contextmanager
def progress(
    steps: int, *, digits: int, report_every: int = 1, done: int = 0
) -> Iterator[Callable[[int, float], None]]:
    """Gives a function to call with each step, counted from 1, and its loss."""
    from tqdm import tqdm

    is_silent = not is_speaker() or done >= steps
    with tqdm(total=steps, initial=done, desc="training", unit="step", disable=is_silent) as bar:

        def report(step: int, loss: float) -> None:
            if not math.isfinite(loss):
                advice = "try a smaller --lr" if step > 1 else "the weights are damaged"
                raise BadInput(f"the loss is {loss} at step {step}; {advice}")
            bar.update()
            if is_speaker() and (step in (1, steps) or step % report_every == 0):
                bar.write(f"step {step} loss {loss:.{digits}f}")

        yield report
