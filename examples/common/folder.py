"""A model's folder as transformers writes it: reading and checking it, and writing another."""

from __future__ import annotations

import contextlib
import json
import math
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from common.console import BadInput, is_speaker
from common.hub import COMPANION_FILES
from plait import Tensor, safetensors

Shapes = dict[str, tuple[int, ...]]
Stored = dict[str, safetensors.StoredTensor]

_WEIGHTS = "model.safetensors"
_GELUS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh", "gelu": "none"}


@contextlib.contextmanager
def _as_bad_input(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot {action} {error.filename}: {error.strerror}") from None
    except ValueError as error:
        raise BadInput(str(error)) from None


class Settings:
    """A config.json or its like. The keys of `fixed` must have those values, or be left out."""

    def __init__(
        self, folder: Path, fixed: Mapping[str, object], name: str = "config.json"
    ) -> None:
        self.path = folder / name
        with _as_bad_input("read"):
            data = self.path.read_bytes()
        try:
            self.values: dict[str, Any] = json.loads(data)
        except ValueError as error:
            raise BadInput(f"{self.path} is not valid JSON: {error}") from None
        if not isinstance(self.values, dict):
            raise BadInput(f"{self.path} is not a JSON object")
        if "model_type" in fixed:
            self.values.setdefault("model_type", fixed["model_type"])
        for key, value in fixed.items():
            if self.values.get(key, value) != value:
                raise self.refusal(key, f"{json.dumps(value)} for this example")

    def refusal(self, key: str, wanted: str) -> BadInput:
        value = json.dumps(self.values.get(key))
        return BadInput(f"{self.path}: {key} is {value}, but must be {wanted}")

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def size(self, key: str, default: int) -> int:
        value = default if self.get(key) is None else self.get(key)
        if type(value) is not int or value < 1:
            raise self.refusal(key, "a positive whole number")
        return value

    def epsilon(self, key: str, default: float) -> float:
        value = self.values.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.refusal(key, "a small number")
        return float(value)

    def gelu(self, key: str, default: str) -> str:
        """The `approximate` of the GELU that the key names."""
        name = str(self.values.get(key, default))
        if name not in _GELUS:
            raise self.refusal(key, f"one of {', '.join(_GELUS)}")
        return _GELUS[name]


def open_weights(folder: Path) -> safetensors.TensorFile:
    single, index = folder / _WEIGHTS, folder / f"{_WEIGHTS}.index.json"
    with _as_bad_input("read"):
        if single.exists():
            return safetensors.open_file(single)
        if index.exists():
            return safetensors.open_index(index)
    raise BadInput(f"{single} is missing, and weights in other formats are not read")


def tie(found: Stored, copy: str, original: str) -> None:
    """Leaves one tensor, named `original`, of two that must be equal if both are stored."""
    if head := found.pop(copy, None):
        table = found.setdefault(original, head)
        if table is not head and not np.array_equal(table.array(), head.array()):
            raise BadInput(f"{head.path}: {head.name} must be tied to {table.name}, but differs")


def check_weights(file: safetensors.TensorFile, found: Stored, shapes: Shapes) -> None:
    """What was found in the file must be exactly what the configuration calls for."""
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


def save(output: Path, settings: Settings, tensors: Mapping[str, Tensor], shapes: Shapes) -> None:
    """Writes a folder like that of `settings`, with other weights. All ranks call."""
    dtypes = {key: "float32" for key in ("dtype", "torch_dtype") if key in settings.values}
    with _as_bad_input("write"):
        safetensors.save_file(tensors, output / _WEIGHTS, {"format": "pt"}, shapes=shapes)
        if not is_speaker():
            return
        text = json.dumps(settings.values | dtypes, indent=2)
        _replace(output / "config.json", text.encode() + b"\n")
        for name in COMPANION_FILES:
            if (source := settings.path.with_name(name)).exists():
                _replace(output / name, source.read_bytes())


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
