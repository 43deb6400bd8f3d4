"""A ResNet folder as transformers writes it: its configuration, preprocessing and weights."""

from __future__ import annotations

import math
import re
from pathlib import Path

from common.folder import Settings, check_weights, open_weights, save

import plait as flow
from plait import Tensor
from plait.utils.global_view import global_mode
from resnet.model import BOTTLENECK_SHRINK, Config, ResNet
from resnet.pixels import Preprocessing

# With any other value of these, the model computes something that the example does not.
_FIXED = {"model_type": "resnet", "num_channels": 3, "hidden_act": "relu"}
_FIXED_PREPROCESSING = {"do_resize": True, "do_rescale": True}
_PREPROCESSOR = "preprocessor_config.json"
_LARGEST_SIDE = 4096
_STORED_AS = {
    r"^stem": "resnet.embedder.embedder",
    r"^stages\.(\d+)": r"resnet.encoder.stages.\1.layers",
    r"^head": "classifier.1",
}
_COUNTER = ".num_batches_tracked"


def _sizes(settings: Settings, key: str, default: list[int], least: int, most: int) -> list[int]:
    values = settings.values.get(key, default)
    if not (values and isinstance(values, list)) or not all(
        type(each) is int and least <= each <= most for each in values
    ):
        raise settings.refusal(key, "a list of sizes that fit the weights")
    return values


def _config_of(settings: Settings, shapes: list[tuple[int, ...]]) -> Config:
    """No size may exceed the weights', so that a bad one is refused before it takes memory."""
    widest = max((size for shape in shapes for size in shape), default=0)
    kind = settings.values.get("layer_type", "bottleneck")
    if kind not in ("basic", "bottleneck"):
        raise settings.refusal("layer_type", '"basic" or "bottleneck"')
    least = BOTTLENECK_SHRINK if kind == "bottleneck" else 1
    widths = _sizes(settings, "hidden_sizes", [256, 512, 1024, 2048], least, widest)
    depths = _sizes(settings, "depths", [3, 4, 6, 3], 1, len(shapes))
    if len(depths) != len(widths):
        raise settings.refusal("depths", "as long as hidden_sizes")
    if (stem_width := settings.size("embedding_size", 64)) > widest:
        raise settings.refusal("embedding_size", "a size that fits the weights")
    halvings = (bool(settings.get(f"downsample_in_{x}")) for x in ("first_stage", "bottleneck"))
    return Config(stem_width, widths, depths, kind == "bottleneck", *halvings)


def _labels_of(settings: Settings) -> list[str]:
    names = settings.values.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    if not isinstance(names, dict) or set(names) != set(map(str, range(len(names)))):
        raise settings.refusal("id2label", "a name for each number from 0 on")
    return [str(names[str(number)]) for number in range(len(names))]


def _for_each_colour(settings: Settings, key: str, least: float) -> tuple[float, ...]:
    given = settings.values.get(key, 0.5)
    values = given if isinstance(given, list) else [given] * 3
    if len(values) != 3 or not all(type(x) in (int, float) and least < x < 1e6 for x in values):
        raise settings.refusal(key, f"a number above {least}, or three of them")
    return tuple(values)


def _preprocessing_of(folder: Path) -> Preprocessing:
    if not (folder / _PREPROCESSOR).exists():
        return Preprocessing()
    settings = Settings(folder, _FIXED_PREPROCESSING, _PREPROCESSOR)
    side = settings.values.get("size", 384)
    side = side.get("shortest_edge") if isinstance(side, dict) else side
    if type(side) is not int or not 1 <= side <= _LARGEST_SIDE:
        raise settings.refusal("size", f"a number up to {_LARGEST_SIDE}, or have a shortest_edge")
    if not 0.25 <= (kept := settings.epsilon("crop_pct", 0.875)) <= 1:
        raise settings.refusal("crop_pct", "from 0.25 to 1")
    if (resample := settings.values.get("resample", 3)) not in range(6):
        raise settings.refusal("resample", "one of Pillow's filters, from 0 to 5")
    mean: tuple[float, ...] = (0, 0, 0)
    deviation: tuple[float, ...] = (1, 1, 1)
    if settings.values.get("do_normalize", True):
        mean = _for_each_colour(settings, "image_mean", -math.inf)
        deviation = _for_each_colour(settings, "image_std", 0)
    scale = settings.epsilon("rescale_factor", 1 / 255)
    return Preprocessing(side, kept, int(resample), scale, mean, deviation)


def _stored_name(name: str) -> str:
    for ours, theirs in _STORED_AS.items():
        name = re.sub(ours, theirs, name)
    return name


def _by_stored_name(model: ResNet) -> dict[str, Tensor]:
    return {_stored_name(name): each for name, each in model.state_dict().items()}


class Pretrained:
    """A model's folder. Its weights are checked against its configuration by `load`."""

    def __init__(self, folder: Path) -> None:
        self.settings = Settings(folder, _FIXED)
        self._file = open_weights(folder)
        self.config = _config_of(self.settings, [each.shape for each in self._file.values()])
        self.labels = _labels_of(self.settings)
        self.preprocessing = _preprocessing_of(folder)

    def load(self, ranks: flow.placement, labels: list[str]) -> ResNet:
        """A replica on each rank. For other labels than the folder's, the head starts from zero."""
        with global_mode(True, ranks, flow.sbp.broadcast):
            model = ResNet(self.config, len(labels))
        keeps_head = labels == self.labels

        def is_read(name: str) -> bool:
            return not name.endswith(_COUNTER) and (keeps_head or "classifier." not in name)

        targets = {name: each for name, each in _by_stored_name(model).items() if is_read(name)}
        found = {name: each for name, each in self._file.items() if is_read(name)}
        check_weights(self._file, found, {name: tuple(x.shape) for name, x in targets.items()})
        for parameter in model.head.parameters():
            flow.nn.init.zeros_(parameter)
        for name, target in targets.items():
            found[name].load_into(target)
        return model

    def save(self, model: ResNet, labels: list[str], output: Path) -> None:
        """Writes a folder like this one, with the model's weights and labels. All ranks call."""
        self.settings.values.pop("num_labels", None)
        self.settings.values |= {
            "architectures": ["ResNetForImageClassification"],
            "id2label": dict(enumerate(labels)),
            "label2id": {label: number for number, label in enumerate(labels)},
        }
        save(output, self.settings, _by_stored_name(model), {})
