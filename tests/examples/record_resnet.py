"""Makes ResNet's part of data/. Run: .peers/bin/python tests/examples/record_resnet.py"""

import json
import tempfile
from pathlib import Path

import resnet_reference
import torch
import transformers
from record import scramble
from resnet_jobs import RECORDED, TINY, make_images


def make_tiny_resnet(folder, **changes):
    sizes = {"embedding_size": 6, "hidden_sizes": [12, 20], "depths": [1, 2], "num_labels": 5}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes | changes))
    scramble(model)
    model(torch.randn(4, 3, 16, 16))  # This moves the running statistics off 0 and 1.
    model.save_pretrained(folder)
    transformers.ConvNextImageProcessorPil(
        size={"shortest_edge": 29}, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.25]
    ).save_pretrained(folder)
    return model


if __name__ == "__main__":
    torch.manual_seed(0)
    tiny = make_tiny_resnet(TINY)
    flags = {"epochs": 3, "batch": 5, "lr": 0.003}
    with tempfile.TemporaryDirectory() as root:
        paths = make_images(Path(root))
        tuned, losses = resnet_reference.finetune(TINY, paths, **flags)
        before, after = (resnet_reference.logits_of(x, TINY, paths).tolist() for x in (tiny, tuned))
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    recorded = {"versions": versions, "flags": flags, "losses": losses}
    RECORDED.write_text(json.dumps(recorded | {"logits": before, "tuned_logits": after}) + "\n")
