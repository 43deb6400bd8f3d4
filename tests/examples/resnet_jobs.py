"""What the tests of examples/resnet share."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

EXAMPLE = Path(__file__).parents[2] / "examples" / "resnet"
FINETUNE, CLASSIFY = EXAMPLE / "finetune.py", EXAMPLE / "classify.py"
DATA = Path(__file__).with_name("data")
TINY, RECORDED = DATA / "tiny-resnet", DATA / "recorded-resnet.json"

PRINT_LOGITS = f"""
    import json, sys
    from pathlib import Path
    sys.path.append({str(EXAMPLE.parent)!r})
    from common import console, hub
    from resnet import classify, pretrained
    import plait as flow

    source, paths = pretrained.Pretrained(hub.locate(sys.argv[1])), [*map(Path, sys.argv[2:])]
    batches = classify.logits_of(source, flow.placement.all("cpu"), paths)
    console.say(json.dumps([row for each in batches for row in each.tolist()]))
"""


def logits_of(launch, ranks, model, paths):
    return np.array(json.loads(launch(PRINT_LOGITS, ranks, model, *paths).stdout))


def make_images(root, count=7, scale=1):
    """Waves that run along one of three ways, in several sizes. Gives the paths, sorted."""
    ways = {"across": (1, 0), "down": (0, 1), "slant": (1, 1)}
    paths = []
    for number in range(count):
        label = list(ways)[number % 3]
        y, x, colour = np.indices((scale * (40 + 3 * number), scale * (61 - 2 * number), 3))
        phase = (ways[label][0] * x + ways[label][1] * y) * 23 // scale + (number + 1) * colour * 37
        pixels = np.abs(phase % 400 - 200) + (x * y + number) % 31
        paths.append(root / label / f"{number:02}.png")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(paths[-1])
    return sorted(paths)
