"""The real microsoft/resnet-50, and the other kinds of ResNet, against transformers."""

import numpy as np
import pytest
import torch
from transformers import ConvNextImageProcessorPil, ResNetConfig, ResNetForImageClassification

from examples import resnet_reference
from examples.gpt2_jobs import as_flags, losses_of
from examples.resnet_jobs import FINETUNE, logits_of, make_images

MODEL = "microsoft/resnet-50"


@pytest.fixture
def paths(tmp_path):
    return make_images(tmp_path / "images", count=5, scale=7)


def test_logits_are_within_a_thousandth(launch, paths):
    model = ResNetForImageClassification.from_pretrained(MODEL)
    expected = resnet_reference.logits_of(model, MODEL, paths)
    np.testing.assert_allclose(logits_of(launch, 2, MODEL, paths), expected, rtol=0, atol=1e-3)


def test_training_gives_the_losses_of_transformers_and_a_model_that_it_loads(
    launch, paths, tmp_path
):
    settings = {"epochs": 2, "batch": 4, "lr": 1e-4}
    _, losses = resnet_reference.finetune(MODEL, paths, **settings)
    job = launch(
        FINETUNE, 2, *as_flags(settings), "--images=images", "--no-augment", "--output=out"
    )
    assert losses_of(job) == pytest.approx(losses, rel=1e-3)

    out = tmp_path / "out"
    tuned, report = ResNetForImageClassification.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    assert tuned.config.id2label == {0: "across", 1: "down", 2: "slant"}
    expected = resnet_reference.logits_of(tuned, out, paths)
    np.testing.assert_allclose(logits_of(launch, 1, out, paths), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("side", "options"),
    [
        (384, {"layer_type": "basic"}),
        (33, {"downsample_in_first_stage": True, "downsample_in_bottleneck": True}),
    ],
)
def test_other_kinds_of_resnet(launch, paths, tmp_path, side, options):
    torch.manual_seed(0)
    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 1], **options)
    model, folder = ResNetForImageClassification(config), tmp_path / "model"
    model.save_pretrained(folder)
    ConvNextImageProcessorPil(size={"shortest_edge": side}).save_pretrained(folder)
    expected = resnet_reference.logits_of(model, folder, paths)
    np.testing.assert_allclose(logits_of(launch, 1, folder, paths), expected, rtol=0, atol=1e-4)
