"""Finding a model's folder: the user's own, or a download from Hugging Face."""

from __future__ import annotations

import logging
import os
from pathlib import Path

import plait as flow
from common.console import BadInput, is_speaker

# What a model's folder may hold beside its configuration and its weights.
COMPANION_FILES = (
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "special_tokens_map.json",
    "added_tokens.json",
)
_WANTED = ["config.json", "model*.safetensors*", *COMPANION_FILES]


def _download(name: str, only_cached: bool) -> Path:
    import huggingface_hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not is_speaker():
        disable_progress_bars()
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, allow_patterns=_WANTED, local_files_only=only_cached
            )
        )
    except Exception as error:  # Its errors come from several libraries, and share no other base.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise BadInput(
            f"--model {name} is not a folder, and Hugging Face did not give it: {cause}"
        ) from None


def locate(name: str) -> Path:
    """The folder of a model. All ranks call; one on each machine downloads, if that is needed."""
    if os.path.isfile(name):
        raise BadInput(f"--model {name} is a file; give the folder that holds it and config.json")
    folder = Path(name) if os.path.isdir(name) else None
    if folder is None and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise BadInput(f"--model {name}: there is no such folder")
    if folder is None and flow.env.get_local_rank() == 0:
        folder = _download(name, only_cached=False)
    flow.comm.barrier()
    return folder or _download(name, only_cached=True)
