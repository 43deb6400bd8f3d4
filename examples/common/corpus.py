"""From a text file to batches of tokens."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from common.console import BadInput

Tokens = NDArray[np.int64]


def read_text(path: Path, encoding: str = "utf-8-sig") -> str:
    """A file's text, with no BOM and with plain newlines."""
    advice = "name its encoding with --encoding, such as cp1252 or utf-16"
    try:
        if path.exists() and not path.is_file():
            raise BadInput(f"{path} is not a regular file, which every rank could read in full")
        text = path.read_text(encoding).removeprefix("\ufeff")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except LookupError:
        raise BadInput(f"--encoding {encoding} is not a text encoding that Python knows") from None
    except UnicodeError as error:
        raise BadInput(f"{path} is not in {encoding} ({error}); {advice}") from None
    if "\0" in text:
        raise BadInput(
            f"{path} has NUL characters when read as {encoding}; if it is text, {advice}"
        )
    if not text.strip():
        raise BadInput(f"{path} is empty: it has no text to train on")
    return text


def check_positions(model: str, positions: int, sequence: int) -> None:
    if sequence > positions:
        raise BadInput(f"--sequence {sequence} is more than the {positions} positions of {model}")


def check_length(path: Path, tokens: Tokens, sequence: int, extra: int = 1) -> None:
    """A sequence takes `sequence + extra` tokens of the text."""
    if len(tokens) < sequence + extra:
        raise BadInput(
            f"{path} is too short: it has {len(tokens)} tokens, and --sequence {sequence} needs "
            f"{sequence + extra}; give more text or a smaller --sequence"
        )


def batch_at(tokens: Tokens, step: int, batch: int, sequence: int) -> tuple[Tokens, Tokens]:
    """The inputs and the targets of a step, counted from 0: the text in order, round and round."""
    starts = np.arange(step * batch, (step + 1) * batch) * sequence % (len(tokens) - sequence)
    positions = starts[:, None] + np.arange(sequence)
    return tokens[positions], tokens[positions + 1]
