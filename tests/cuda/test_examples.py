"""The examples with --device cuda, against what was recorded from PyTorch."""

import json

import numpy as np
import pytest

from examples import bert_jobs, gpt2_jobs, resnet_jobs
from examples.gpt2_jobs import as_flags, losses_of
from support import gpu

pytestmark = gpu.needs_gpu


@pytest.fixture
def on_cuda(launch):
    return lambda *words: launch(*words, "--device=cuda", env=gpu.ON_GPU)


@pytest.mark.parametrize("flags", [["--parallel=tp"], ["--parallel=pp", "--graph"]])
def test_gpt2_gives_the_losses_of_pytorch(on_cuda, flags):
    job = on_cuda(gpt2_jobs.FINETUNE, 2, *flags, *gpt2_jobs.tiny_flags())
    assert losses_of(job) == pytest.approx(gpt2_jobs.RECORDED["finetune"]["losses"], rel=1e-5)


def test_plans_that_a_cpu_saved_give_its_sample(launch, on_cuda):
    generate, flags = gpt2_jobs.EXAMPLE / "generate.py", ("--plans=plans", "--top-k=1")
    flags += ("--prompt=The rope", "--sample-length=7")
    expected = launch(generate, 1, *flags, "--model", gpt2_jobs.TINY, "--lengths", 2, 8).stdout
    assert expected.startswith("The rope")
    assert on_cuda(generate, 1, *flags).stdout == expected


def test_bert_gives_the_losses_of_pytorch(on_cuda):
    job = on_cuda(bert_jobs.FINETUNE, 2, *bert_jobs.tiny_flags())
    assert losses_of(job) == pytest.approx(bert_jobs.RECORDED["losses"], rel=1e-5)


def test_resnet_trains_and_classifies_as_pytorch_does(on_cuda, tmp_path):
    recorded = json.loads(resnet_jobs.RECORDED.read_text())
    paths = resnet_jobs.make_images(tmp_path / "images")
    flags = as_flags({"model": resnet_jobs.TINY, "images": "images", **recorded["flags"]})
    job = on_cuda(resnet_jobs.FINETUNE, 2, *flags, "--no-augment", "--output=tuned")
    assert losses_of(job) == pytest.approx(recorded["losses"], rel=1e-4)
    guesses = [["across", "down", "slant"][i] for i in np.argmax(recorded["tuned_logits"], 1)]
    lines = on_cuda(resnet_jobs.CLASSIFY, 1, "--model=tuned", *paths).stdout.splitlines()
    assert [line.split()[-2] for line in lines] == guesses
