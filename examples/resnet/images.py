"""A folder of images with a sub-folder for each class, as a dataset."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
from common.console import BadInput, is_speaker, say
from common.flags import as_text
from numpy.typing import NDArray

import plait as flow
from plait.utils.data import DataLoader, Dataset
from resnet.pixels import Preprocessing, read_image

# Pillow cannot read the last two, and a user should hear that rather than miss their photos.
_EXTENSIONS = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm",
    ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif",
}  # fmt: skip
_MOST_NAMED = 20


class Example(NamedTuple):
    path: Path
    label: str


def _refuse(error: OSError) -> NoReturn:
    raise BadInput(f"cannot read the folder {error.filename}: {error.strerror}")


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _images_under(folder: Path) -> Iterator[Path]:
    """In an order that is the same on every machine. Links are followed, but not in circles."""
    seen = {os.path.realpath(folder), os.path.realpath(folder.parent)}
    for parent, folders, files in os.walk(folder, onerror=_refuse, followlinks=True):
        real = {os.path.realpath(Path(parent, x)): x for x in sorted(folders) if not _is_stray(x)}
        folders[:] = [name for place, name in real.items() if place not in seen]
        seen.update(real)
        paths = (Path(parent, name) for name in sorted(files) if not _is_stray(name))
        yield from (each for each in paths if each.suffix.lower() in _EXTENSIONS)


def find_examples(root: Path) -> list[Example]:
    _, folders, _ = next(os.walk(root, onerror=_refuse))
    examples = []
    for name in sorted(each for each in folders if not _is_stray(each)):
        found = [Example(path, as_text(name)) for path in _images_under(root / name)]
        if not found:
            say(f"{root / name} holds no images, so it is not a class")
        examples += found
    return examples


def labels_of(root: Path, examples: list[Example]) -> list[str]:
    labels = sorted({each.label for each in examples})
    if len(labels) < 2:
        found = f"only {labels[0]}" if labels else "none"
        raise BadInput(
            f"--images {root} needs a sub-folder of images for each of two classes or more, "
            f"but has {found}"
        )
    return labels


def _problems(examples: list[Example]) -> list[str | None]:
    def problem(path: Path) -> str | None:
        try:
            read_image(path, is_trial=True)
        except BadInput as error:
            return str(error)
        return None

    return [problem(each.path) for each in examples]


def readable(examples: list[Example], workers: int, *, skips: bool) -> list[Example]:
    """The ranks share a trial of every image, so that no training is lost to a bad one."""
    from tqdm import tqdm

    ranks, batch = flow.placement.all("cpu"), 16 * flow.env.get_world_size()
    trials: DataLoader[Example] = DataLoader(
        examples, batch, num_workers=workers, collate_fn=_problems, placement=ranks
    )
    bar = tqdm(trials, "checking images", unit="batch", delay=5, disable=not is_speaker())
    problems = [each for some in bar for each in some]
    found = [each for each in problems if each]
    named = found[:_MOST_NAMED] + [f"and {len(found) - _MOST_NAMED} more"] * (
        len(found) > _MOST_NAMED
    )
    if found and not skips:
        raise BadInput("\n".join([*named, "--skip-unreadable trains without them"]))
    for each in named:
        say(f"skipped: {each}")
    return [each for each, problem in zip(examples, problems, strict=True) if not problem]


@dataclass
class Images(Dataset[tuple[NDArray[np.float32], int]]):
    """Each example's pixels, and the place of its label in `labels`."""

    examples: list[Example]
    labels: list[str]
    preprocessing: Preprocessing
    augments: bool = False

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> tuple[NDArray[np.float32], int]:
        path, label = self.examples[index]
        pixels = self.preprocessing(read_image(path), augments=self.augments)
        return pixels, self.labels.index(label)
