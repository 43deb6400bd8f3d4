"""examples/resnet on a tiny model, against what record_resnet.py got from transformers."""

import importlib
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import plait as flow
from examples.gpt2_jobs import as_flags, losses_of
from examples.resnet_jobs import CLASSIFY, EXAMPLE, FINETUNE, RECORDED, TINY, make_images

EXPECTED = json.loads(RECORDED.read_text())
FLAGS = as_flags({"model": TINY, "images": "images", **EXPECTED["flags"]})
RED, BLUE, WHITE, GREY = [255, 0, 0], [0, 0, 255], [255] * 3, [100] * 3


@pytest.fixture
def paths(tmp_path):
    return make_images(tmp_path / "images")


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    return importlib.import_module


@pytest.fixture
def logits_of(module):
    def run(folder, paths):
        source = module("resnet.pretrained").Pretrained(folder)
        [logits] = module("resnet.classify").logits_of(source, flow.placement.all("cpu"), paths)
        return logits.numpy()

    return run


def test_logits_are_those_of_transformers(logits_of, paths):
    np.testing.assert_allclose(logits_of(TINY, paths), EXPECTED["logits"], atol=1e-4)


def test_three_ranks_train_and_save_what_pytorch_does(launch, logits_of, paths, tmp_path):
    """The last batch of an epoch has two images, so one rank has none."""
    root = tmp_path / "images"
    for stray in ".DS_Store", "down/.DS_Store", "down/._01.png", "down/Thumbs.db", "notes.txt":
        (root / stray).write_text("no image")
    (root / "empty").mkdir()
    (root / "slant" / "cut.png").write_bytes(paths[0].read_bytes()[:200])
    paths[1] = paths[1].rename(paths[1].with_suffix(".PNG"))
    more = ["--no-augment", "--skip-unreadable", "--output=tuned", "--validation=images"]
    job = launch(FINETUNE, 3, *FLAGS, *more)
    assert losses_of(job) == pytest.approx(EXPECTED["losses"], rel=1e-4)
    assert "skipped: cannot read images/slant/cut.png: image file is truncated" in job.stdout
    assert "6/6" in job.stderr
    tuned = np.array(EXPECTED["tuned_logits"])
    np.testing.assert_allclose(logits_of(tmp_path / "tuned", paths), tuned, atol=1e-4)

    guesses = [["across", "down", "slant"][each] for each in tuned.argmax(1)]
    right = sum(guess == path.parent.name for guess, path in zip(guesses, paths, strict=True))
    assert f": {right} of 7 images" in job.stdout
    lines = launch(CLASSIFY, 2, "--model=tuned", *paths).stdout.splitlines()
    assert [line.split()[-2] for line in lines] == guesses


def test_augmentation_does_not_depend_on_the_ranks(launch, paths):
    alone = losses_of(launch(FINETUNE, 1, *FLAGS, "--steps=3", "--workers=0"))
    assert alone != pytest.approx(EXPECTED["losses"][:3], rel=1e-4)
    assert losses_of(launch(FINETUNE, 2, *FLAGS, "--steps=3")) == pytest.approx(alone, rel=1e-4)


def test_every_unreadable_image_is_named_once_before_training(launch, paths):
    paths[0].write_text("<html>")
    paths[-1].unlink()
    paths[-1].symlink_to("nowhere")
    job = launch(FINETUNE, 2, *FLAGS, check=False)
    assert (job.returncode, job.stdout) == (1, "")
    assert job.stderr.splitlines() == [
        "error: cannot read images/across/00.png: it is not an image in a known format",
        "cannot read images/slant/05.png: No such file or directory",
        "--skip-unreadable trains without them",
    ]


def palette_image():
    image = Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P")
    image.putpalette([*RED, *BLUE])
    return image


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was held on its side.
    return {"exif": exif}


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("grey.png", Image.new("L", (1, 1), 100), {}, [[GREY]]),
        ("bits.bmp", Image.new("1", (1, 1), 1), {}, [[WHITE]]),
        ("deep.png", Image.new("I;16", (1, 1), 100 * 257), {}, [[GREY]]),
        ("deep.pgm", Image.new("I", (1, 1), 100 * 257), {}, [[GREY]]),
        ("deep.tif", Image.new("I;16B", (1, 1), 100 * 257), {}, [[GREY]]),
        ("float.tif", Image.new("F", (1, 1), 100 / 255), {}, [[GREY]]),
        ("ink.jpg", Image.new("CMYK", (1, 1), (0, 255, 255, 0)), {}, [[RED]]),
        ("alpha.png", Image.new("RGBA", (1, 1), (255, 0, 0, 51)), {}, [[[255, 204, 204]]]),
        ("alpha.webp", Image.new("RGBA", (1, 1), 0), {"lossless": True}, [[WHITE]]),
        ("clear.png", Image.new("LA", (1, 1), 0), {}, [[WHITE]]),
        ("palette.gif", palette_image(), {}, [[RED, BLUE]]),
        ("hole.png", palette_image(), {"transparency": 0}, [[WHITE, BLUE]]),
        ("turned.png", palette_image(), turned(), [[RED], [BLUE]]),
        ("turned.tif", palette_image(), turned(), [[RED], [BLUE]]),
        ("turned.jpg", Image.new("L", (2, 1), 100), turned(), [[GREY], [GREY]]),
        ("bad-exif.jpg", Image.new("L", (1, 1), 100), {"exif": b"Exif\0\0junk"}, [[GREY]]),
    ],
)
def test_every_kind_of_image_is_read_as_it_looks(module, tmp_path, name, image, options, expected):
    image.save(tmp_path / name, **options)
    assert np.asarray(module("resnet.pixels").read_image(tmp_path / name)).tolist() == expected


def test_a_trial_finds_a_cut_jpeg_and_does_not_wait_for_a_pipe(module, paths, tmp_path):
    cut, pipe = tmp_path / "cut.jpg", tmp_path / "pipe.jpg"
    Image.open(paths[0]).save(cut)
    cut.write_bytes(cut.read_bytes()[:-100])
    os.mkfifo(pipe)
    for path, words in (cut, r"cut\.jpg: image file is truncated"), (pipe, "not a regular file"):
        with pytest.raises(module("common.console").BadInput, match=words):
            module("resnet.pixels").read_image(path, is_trial=True)


def test_a_strip_and_a_dot_fill_the_square(module):
    for size in (1, 1), (1, 1_000_000):
        pixels = module("resnet.pixels").Preprocessing()(Image.new("RGB", size, "white"))
        assert (pixels.shape, pixels[0].min()) == ((3, 224, 224), pytest.approx(0.515 / 0.229))


def test_classes_may_nest_and_link_but_must_be_two(module, tmp_path):
    images, bad_input = module("resnet.images"), module("common.console").BadInput
    (tmp_path / "cat" / "more").mkdir(parents=True)
    (tmp_path / "cat" / "more" / "a.JPEG").touch()
    (tmp_path / "cat" / "more" / "circle").symlink_to("..")
    (tmp_path / ".cache").symlink_to("cat")
    examples = images.find_examples(tmp_path)
    assert examples == [(tmp_path / "cat" / "more" / "a.JPEG", "cat")]
    with pytest.raises(bad_input, match="but has only cat"):
        images.labels_of(tmp_path, examples)
    with pytest.raises(bad_input, match="missing: No such file"):
        images.find_examples(tmp_path / "missing")


@pytest.mark.parametrize(
    ("file", "edit", "words"),
    [
        ("config.json", {"model_type": "bert"}, 'must be "resnet"'),
        ("config.json", {"depths": [1, 3]}, "lacks resnet.encoder.stages.1.layers.2"),
        ("config.json", {"hidden_sizes": [12, 10**9]}, "hidden_sizes is"),
        ("config.json", {"id2label": {"0": "a"}}, "classifier.1.weight has shape"),
        ("preprocessor_config.json", {"size": {"height": 9}}, "size is"),
        ("preprocessor_config.json", {"image_std": [1, 0, 1]}, "image_std is"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(module, logits_of, tmp_path, file, edit, words):
    path = shutil.copytree(TINY, tmp_path / "model") / file
    path.write_text(json.dumps(json.loads(path.read_bytes()) | edit))
    with pytest.raises(module("common.console").BadInput, match=words):
        logits_of(path.parent, [])
