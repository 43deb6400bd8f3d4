"""The tokenizer of a model's folder, with either generation of the `tokenizers` library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.console import BadInput
from common.corpus import Tokens


def _compiled(tokenizer: Any) -> Any:
    """The form that encodes, set to neither cut nor pad. Version 1 of the library compiles it."""
    if hasattr(tokenizer, "compile"):
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Tokenizer:
    """It never cuts or pads a text, and puts no tokens around it.

    A folder with no tokenizer.json must have the `older` files. `assemble` takes their paths, and
    gives the library's tokenizer, which then gets those `specials` that its vocabulary has.
    """

    def __init__(
        self,
        folder: Path,
        vocabulary: int,
        older: Sequence[str],
        assemble: Callable[..., Any],
        specials: Sequence[str],
    ) -> None:
        import tokenizers

        self._folder, self._vocabulary = folder, vocabulary
        whole, parts = folder / "tokenizer.json", [folder / name for name in older]
        if not whole.exists() and not all(part.exists() for part in parts):
            raise BadInput(f"{whole} is missing, and so is {' or '.join(older)}")
        try:
            if whole.exists():
                made = tokenizers.Tokenizer.from_file(str(whole))
            else:
                made = assemble(*map(str, parts))
                id_of = _compiled(made).token_to_id
                made.add_special_tokens([each for each in specials if id_of(each) is not None])
            self._tokenizer = _compiled(made)
        except Exception as error:  # The library raises nothing more specific.
            files = whole if whole.exists() else folder / " with ".join(older)
            raise BadInput(f"{files} is not a valid tokenizer: {error}") from None

    def encode(self, text: str) -> Tokens:
        tokens = np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, np.int64)
        if tokens.max(initial=0) >= self._vocabulary:
            raise BadInput(
                f"the tokenizer in {self._folder} gives the token {tokens.max()}, but the model "
                f"has only {self._vocabulary}"
            )
        return tokens

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))
