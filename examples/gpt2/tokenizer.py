"""The tokenizer of a model's folder, with either generation of the `tokenizers` library."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from console import BadInput

_END = "<|endoftext|>"


def _specify(vocab_file: Path, merges_file: Path) -> dict[str, Any]:
    """The tokenizer.json that GPT-2's two older files stand for."""
    vocab = json.loads(vocab_file.read_bytes())
    lines = merges_file.read_text("utf-8").splitlines()
    merges = [line for line in lines if line and not line.startswith("#version")]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    special = (
        [{"id": vocab[_END], "content": _END, "special": True, **plain}] if _END in vocab else []
    )
    return {
        "version": "1.0",
        "added_tokens": special,
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }


def read_tokenizer(folder: Path) -> Any:
    """An object with `encode(text).ids` and `decode(ids)`, which never cuts or pads a text."""
    import tokenizers

    whole, vocab, merges = folder / "tokenizer.json", folder / "vocab.json", folder / "merges.txt"
    if not whole.exists() and not (vocab.exists() and merges.exists()):
        raise BadInput(f"{whole} is missing, and so is {vocab.name} or {merges.name}")
    try:
        spec = json.loads(whole.read_bytes()) if whole.exists() else _specify(vocab, merges)
        spec |= {"truncation": None, "padding": None}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
        # From version 1 on, a Tokenizer only describes one.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # The library raises nothing more specific.
        files = whole if whole.exists() else f"{vocab} with {merges.name}"
        raise BadInput(f"{files} is not a valid tokenizer: {error}") from None
