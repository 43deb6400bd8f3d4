"""From an image file of any common kind to the array that the model takes."""

from __future__ import annotations

import contextlib
import os
import random
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from common.console import BadInput
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows other formats, for some of which it would run another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
# From this side on, transformers squeezes the whole image into the square.
_UNCROPPED_SIDE = 384
_LONGEST_ASPECT = 32


def _as_rgb(image: Image) -> Image:
    from PIL import Image

    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these at 255.
        grey = np.nan_to_num(np.asarray(image, np.float32))
        if image.mode == "F":
            grey *= 255 if grey.max() <= 1 else 1
        elif image.mode != "I" or image.format != "TIFF" or grey.max() > 255:
            grey /= 257
        image = Image.fromarray(grey.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_image(path: Path, *, is_trial: bool = False) -> Image:
    """Upright, in 8-bit RGB, and on white. A trial may decode it at a smaller size."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    Image.init()
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise OSError("it is not a regular file")
        formats = [each for each in _FORMATS if each in Image.OPEN]
        # Given a path, Pillow maps an uncompressed TIFF, and garbles one that is to be turned.
        with warnings.catch_warnings(action="ignore"), open(path, "rb") as file:
            image = Image.open(file, formats=formats)
            if is_trial:
                image.draft(None, (1, 1))
            image.load()
            with contextlib.suppress(Exception):  # Damaged EXIF data does not spoil the picture.
                ImageOps.exif_transpose(image, in_place=True)
            return _as_rgb(image)
    except UnidentifiedImageError:
        cause = "it is not an image in a known format"
    except Exception as error:  # Pillow's decoders raise errors of many types.
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    raise BadInput(f"cannot read {path}: {cause}")


@dataclass(frozen=True)
class Preprocessing:
    """What transformers does for ResNet. The defaults are those of ImageNet."""

    side: int = 224
    kept: float = 0.875
    resample: int = 3
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    deviation: tuple[float, ...] = (0.229, 0.224, 0.225)

    def __call__(self, image: Image, *, augments: bool = False) -> NDArray[np.float32]:
        """Colours, height, width: the middle square, or a random one that may be mirrored."""
        size = self.side, self.side
        if self.side < _UNCROPPED_SIDE:
            # A thin strip would otherwise be enlarged to gigabytes.
            longest = _LONGEST_ASPECT * min(image.size)
            left, top = (max(0, each - longest) // 2 for each in image.size)
            image = image.crop((left, top, image.width - left, image.height - top))
            short, now = int(self.side / self.kept), min(image.size)
            size = short * image.width // now, short * image.height // now
        values = np.asarray(image.resize(size, self.resample))
        spares = (each - self.side for each in size)
        left, top = (random.randint(0, each) if augments else each // 2 for each in spares)
        values = values[top : top + self.side, left : left + self.side]
        if augments and random.random() < 0.5:
            values = values[:, ::-1]
        normal = (values * self.scale - self.mean) / self.deviation
        return np.ascontiguousarray(normal.transpose(2, 0, 1), np.float32)
