"""The tokenizer of a model's folder, with either generation of the `tokenizers` library."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.console import BadInput
from common.corpus import Tokens


def special_token(content: str, vocab: Mapping[str, int]) -> dict[str, Any]:
    """An entry of a tokenizer.json's "added_tokens"."""
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": vocab[content], "content": content, "special": True, **plain}


class Tokenizer:
    """It never cuts or pads a text, and puts no tokens around it.

    A folder with no tokenizer.json must have the `older` files. `specify` takes their paths, and
    gives the tokenizer.json that they stand for.
    """

    def __init__(
        self,
        folder: Path,
        vocabulary: int,
        older: Sequence[str],
        specify: Callable[..., dict[str, Any]],
    ) -> None:
        import tokenizers

        self._folder, self._vocabulary = folder, vocabulary
        whole, parts = folder / "tokenizer.json", [folder / name for name in older]
        if not whole.exists() and not all(part.exists() for part in parts):
            raise BadInput(f"{whole} is missing, and so is {' or '.join(older)}")
        try:
            spec = json.loads(whole.read_bytes()) if whole.exists() else specify(*parts)
            spec |= {"truncation": None, "padding": None, "post_processor": None}
            made = tokenizers.Tokenizer.from_str(json.dumps(spec))
            # From version 1 on, a Tokenizer only describes one.
            self._tokenizer: Any = made.compile() if hasattr(made, "compile") else made
        except Exception as error:  # The library raises nothing more specific.
            files = whole if whole.exists() else folder / " with ".join(older)
            raise BadInput(f"{files} is not a valid tokenizer: {error}") from None

    def encode(self, text: str) -> Tokens:
        tokens = np.array(self._tokenizer.encode(text).ids, np.int64)
        if tokens.max(initial=0) >= self._vocabulary:
            raise BadInput(
                f"the tokenizer in {self._folder} gives the token {tokens.max()}, but the model "
                f"has only {self._vocabulary}"
            )
        return tokens

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))
