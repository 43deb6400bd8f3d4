"""A GPT-2 folder as transformers writes it: its configuration, tokenizer and weights."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from console import BadInput, is_speaker
from corpus import Tokens
from hub import TOKENIZER_FILES
from model import GPT2, Config
from tokenizer import read_tokenizer

from plait import safetensors

_WEIGHTS = "model.safetensors"
_PREFIX = "transformer."
_MASK = re.compile(r"h\.\d+\.attn\.(masked_)?bias")
_GELUS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh", "gelu": "none"}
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


@contextlib.contextmanager
def _as_bad_input(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot {action} {error.filename}: {error.strerror}") from None
    except ValueError as error:
        raise BadInput(str(error)) from None


def _read_settings(path: Path) -> dict[str, Any]:
    with _as_bad_input("read"):
        data = path.read_bytes()
    try:
        settings = json.loads(data)
    except ValueError as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise BadInput(f"{path} is not a JSON object")
    return settings


def _config_of(path: Path, settings: dict[str, Any], dropout: float) -> Config:
    def refusal(key: str, wanted: str) -> BadInput:
        return BadInput(f"{path}: {key} is {json.dumps(settings[key])}, but must be {wanted}")

    def size(key: str, default: int) -> int:
        value = default if settings.get(key) is None else settings[key]
        if type(value) is not int or value < 1:
            raise refusal(key, "a positive whole number")
        return value

    for key, value in _FIXED.items():
        if settings.get(key, value) != value:
            raise refusal(key, f"{json.dumps(value)} for this example")
    activation = str(settings.get("activation_function", "gelu_new"))
    if activation not in _GELUS:
        raise refusal("activation_function", f"one of {', '.join(_GELUS)}")
    epsilon = settings.get("layer_norm_epsilon", 1e-5)
    if type(epsilon) not in (int, float) or not 0 <= epsilon < math.inf:
        raise refusal("layer_norm_epsilon", "a small number")
    vocabulary, positions, width, layers, heads = (size(*each) for each in _DEFAULT_SIZES.items())
    if width % heads:
        raise BadInput(f"{path}: n_embd {width} is not a multiple of n_head {heads}")
    hidden = size("n_inner", 4 * width)
    return Config(
        vocabulary, positions, width, hidden, layers, heads, dropout, epsilon, _GELUS[activation]
    )


def _open_weights(folder: Path) -> safetensors.TensorFile:
    single, index = folder / _WEIGHTS, folder / f"{_WEIGHTS}.index.json"
    with _as_bad_input("read"):
        if single.exists():
            return safetensors.open_file(single)
        if index.exists():
            return safetensors.open_index(index)
    raise BadInput(f"{single} is missing, and weights in other formats are not read")


def _stored_shapes(config: Config) -> dict[str, tuple[int, ...]]:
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
    shapes: dict[str, tuple[int, ...]] = {
        "wte.weight": (config.vocabulary, width),
        "wpe.weight": (config.positions, width),
    }
    for name, shape in (layers | {"ln_f": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return shapes


def _match_weights(
    file: safetensors.TensorFile, config: Config
) -> dict[str, safetensors.StoredTensor]:
    """The file's tensors under the model's names, if they are exactly those that it needs."""
    found: dict[str, safetensors.StoredTensor] = {}
    for key, stored in file.items():
        name = key.removeprefix(_PREFIX)
        if name in found:
            raise BadInput(f"{file.path} has {name} both with and without the prefix {_PREFIX}")
        if not _MASK.fullmatch(name):
            found[name] = stored
    if head := found.pop("lm_head.weight", None):
        table = found.setdefault("wte.weight", head)
        if table is not head and not np.array_equal(table.array(), head.array()):
            raise BadInput(f"{file.path}: {head.name} must be tied to {table.name}, but differs")

    shapes = _stored_shapes(config)
    for names, problem in (
        ([name for name in shapes if name not in found], "lacks {}, which config.json calls for"),
        ([name for name in found if name not in shapes], "has {}, which config.json rules out"),
    ):
        if names:
            listed = names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
            raise BadInput(f"{file.path} {problem.format(listed)}")
    for name, shape in shapes.items():
        stored = found[name]
        if stored.shape != shape:
            raise BadInput(
                f"{stored.path}: {stored.name} has shape {list(stored.shape)}, "
                f"but config.json calls for {list(shape)}"
            )
        if not stored.dtype.is_floating_point:
            raise BadInput(f"{stored.path}: {stored.name} is {stored.code}, not floating point")
    return found


class Pretrained:
    """A folder whose files have been checked against each other. No weight is read until `load`."""

    def __init__(self, folder: Path, dropout: float = 0.0) -> None:
        self.folder = folder
        self.settings = _read_settings(folder / "config.json")
        self.config = _config_of(folder / "config.json", self.settings, dropout)
        with _as_bad_input("read"):
            self._weights = _match_weights(_open_weights(folder), self.config)
        self._tokenizer = read_tokenizer(folder)

    def encode(self, text: str) -> Tokens:
        tokens = np.array(self._tokenizer.encode(text).ids, np.int64)
        if tokens.max(initial=0) >= self.config.vocabulary:
            raise BadInput(
                f"the tokenizer in {self.folder} gives the token {tokens.max()}, but the model "
                f"has only {self.config.vocabulary}"
            )
        return tokens

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def load(self, model: GPT2) -> None:
        """Fills a model in any layout. Each rank reads only its own regions of the file."""
        for name, parameter in model.named_parameters():
            self._weights[name].reshape(parameter.shape).load_into(parameter)

    def save(self, model: GPT2, output: Path) -> None:
        """Writes a folder like this one, with the weights of `model`. All ranks call."""
        tensors = {_PREFIX + name: each for name, each in model.named_parameters()}
        shapes = {_PREFIX + name: shape for name, shape in _stored_shapes(self.config).items()}
        dtypes = {key: "float32" for key in ("dtype", "torch_dtype") if key in self.settings}
        settings = self.settings | dtypes | {"model_type": "gpt2"}
        with _as_bad_input("write"):
            safetensors.save_file(tensors, output / _WEIGHTS, {"format": "pt"}, shapes=shapes)
            if not is_speaker():
                return
            _replace(output / "config.json", json.dumps(settings, indent=2).encode() + b"\n")
            for name in ("generation_config.json", *TOKENIZER_FILES):
                if (self.folder / name).exists():
                    _replace(output / name, (self.folder / name).read_bytes())


def _replace(path: Path, data: bytes) -> None:
    # A rename, since the old file may be a link into the Hugging Face cache.
    draft = path.with_name(f".{path.name}.tmp")
    draft.write_bytes(data)
    draft.replace(path)


def prepare_output(output: Path) -> None:
    """Makes the folder and tries to write in it, so that no training is lost to a bad path."""
    if not is_speaker():
        return
    if os.path.exists(output) and not os.path.isdir(output):
        raise BadInput(f"--output {output} is a file, not a folder")
    try:
        output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output).close()
    except OSError as error:
        raise BadInput(f"cannot write in --output {output}: {error.strerror}") from None
