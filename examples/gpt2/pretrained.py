"""A GPT-2 folder as transformers writes it: its configuration, tokenizer and weights."""

from __future__ import annotations

import re
from importlib import import_module
from pathlib import Path
from typing import Any

from common.console import BadInput
from common.folder import Settings, Shapes, Stored, check_weights, open_weights, save, tie
from common.tokenizer import Tokenizer
from model import GPT2, Config

from plait import safetensors

_END = "<|endoftext|>"
_WORD = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_PREFIX = "transformer."
_MASK = re.compile(r"h\.\d+\.attn\.(masked_)?bias")
_DEFAULT_SIZES = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
}
# With any other value of these, the model computes something that model.py does not.
_FIXED = {
    "model_type": "gpt2",
    "add_cross_attention": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "tie_word_embeddings": True,
}


def _config_of(settings: Settings, dropout: float) -> Config:
    gelu = settings.gelu("activation_function", "gelu_new")
    epsilon = settings.epsilon("layer_norm_epsilon", 1e-5)
    sizes = (settings.size(*each) for each in _DEFAULT_SIZES.items())
    vocabulary, positions, width, layers, heads = sizes
    if width % heads:
        raise BadInput(f"{settings.path}: n_embd {width} is not a multiple of n_head {heads}")
    hidden = settings.size("n_inner", 4 * width)
    return Config(vocabulary, positions, width, hidden, layers, heads, dropout, epsilon, gelu)


def _byte_pairs(vocab_file: str, merges_file: str) -> Any:
    library: Any = import_module("tokenizers")
    if hasattr(library, "ByteLevelBPETokenizer"):  # Version 1 of the library has only its parts.
        return library.ByteLevelBPETokenizer(vocab_file, merges_file)
    tokenizer = library.Tokenizer(library.models.BPE(vocab_file, merges_file, byte_level=True))
    tokenizer.pre_tokenizer = library.pre_tokenizers.Split(library.Regex(_WORD))
    tokenizer.decoder = library.decoders.ByteLevel()
    return tokenizer


def open_tokenizer(folder: Path, vocabulary: int) -> Tokenizer:
    return Tokenizer(folder, vocabulary, ("vocab.json", "merges.txt"), _byte_pairs, [_END])


def _stored_shapes(config: Config) -> Shapes:
    """Every tensor of a file. There the heads are no axis, and matrices are [inputs, outputs]."""
    width = config.width
    block = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, config.hidden),
        "mlp.c_proj": (config.hidden, width),
    }
    layers = {f"h.{i}.{name}": shape for i in range(config.layers) for name, shape in block.items()}
    shapes: Shapes = {
        "wte.weight": (config.vocabulary, width),
        "wpe.weight": (config.positions, width),
    }
    for name, shape in (layers | {"ln_f": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return shapes


def _match_weights(file: safetensors.TensorFile, config: Config) -> Stored:
    """The file's tensors under the model's names, if they are exactly those that it needs."""
    found: Stored = {}
    for key, stored in file.items():
        name = key.removeprefix(_PREFIX)
        if name in found:
            raise BadInput(f"{file.path} has {name} both with and without the prefix {_PREFIX}")
        if not _MASK.fullmatch(name):
            found[name] = stored
    tie(found, "lm_head.weight", "wte.weight")
    check_weights(file, found, _stored_shapes(config))
    return found


class Pretrained:
    """A folder whose files have been checked against each other. No weight is read until `load`."""

    def __init__(self, folder: Path, dropout: float = 0.0) -> None:
        self.settings = Settings(folder, _FIXED)
        self.config = _config_of(self.settings, dropout)
        self._weights = _match_weights(open_weights(folder), self.config)
        self.tokenizer = open_tokenizer(folder, self.config.vocabulary)

    def load(self, model: GPT2) -> None:
        """Fills a model in any layout. Each rank reads only its own regions of the file."""
        for name, parameter in model.named_parameters():
            self._weights[name].reshape(parameter.shape).load_into(parameter)

    def save(self, model: GPT2, output: Path) -> None:
        """Writes a folder like this one, with the weights of `model`. All ranks call."""
        tensors = {_PREFIX + name: each for name, each in model.named_parameters()}
        shapes = {_PREFIX + name: shape for name, shape in _stored_shapes(self.config).items()}
        save(output, self.settings, tensors, shapes)
