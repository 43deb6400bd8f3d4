"""Prints the likeliest class of each image, by a pretrained or a fine-tuned ResNet."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
from common import console, flags, hub
from common.console import say
from numpy.typing import NDArray

import plait as flow
from plait.utils.data import DataLoader
from resnet.pixels import read_image
from resnet.pretrained import Pretrained

BATCH = 16


@flow.no_grad()
def logits_of(
    source: Pretrained, ranks: flow.placement, paths: list[Path]
) -> Iterator[flow.Tensor]:
    """A tensor for each batch of the images."""

    def read(some: list[Path]) -> NDArray[np.float32]:
        return np.stack([source.preprocessing(read_image(path)) for path in some])

    model = source.load(ranks, source.labels).eval()
    for pixels in DataLoader(paths, BATCH, collate_fn=read, placement=ranks):
        yield model(pixels)


def main() -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("images", type=Path, nargs="+", metavar="IMAGE")
    flags.add_model(parser, "microsoft/resnet-50")
    flags.add_device(parser)
    args = parser.parse_args()
    ranks, source = flags.all_ranks(args), Pretrained(hub.locate(args.model))
    batches = logits_of(source, ranks, args.images)
    rows = (row for logits in batches for row in logits.softmax(1).numpy())
    for path, chances in zip(args.images, rows, strict=True):
        say(f"{path}: {source.labels[chances.argmax()]} ({chances.max():.1%})")


if __name__ == "__main__":
    console.run(main)
