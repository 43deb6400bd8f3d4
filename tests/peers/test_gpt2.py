"""The real distilgpt2 under every layout, against transformers on one process."""

import functools

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, GPT2LMHeadModel

from examples import gpt2_reference
from examples.gpt2_jobs import (
    EXAMPLE,
    FINETUNE,
    IMPORTS_EXAMPLE,
    LAYOUTS,
    SPLIT_LAYOUTS,
    as_flags,
    eval_losses_of,
    losses_of,
    sample_of,
)

MODEL, STORY = "distilbert/distilgpt2", EXAMPLE / "ropewalk.txt"
SETTINGS = {"steps": 10, "batch": 4, "sequence": 32, "lr": 1e-4, "clip": 1.0}
FLAGS = as_flags({"model": MODEL, "text": STORY, "sample_length": 0, **SETTINGS})
PROMPT = "The captain walked along the"
SAVE_LOGITS = """
    import sys
    from pathlib import Path
    import layouts, numpy, pretrained
    import plait as flow

    layout, source = layouts.choose("tp"), pretrained.Pretrained(Path("tuned"))
    model = layout.build(source.config)
    source.load(model)
    tokens = layout.batch_of(source.tokenizer.encode(sys.argv[1])[None])
    logits = model.logits(model.features(tokens)).numpy()
    if flow.env.get_rank() == 0:
        numpy.save("logits.npy", logits)
"""
_one_rank_losses = []


@functools.cache
def reference():
    return gpt2_reference.finetune(MODEL, STORY.read_text("utf-8"), **SETTINGS)


@pytest.mark.parametrize(("parallel", "ranks"), LAYOUTS)
def test_every_layout_gives_the_losses_of_transformers(launch, parallel, ranks):
    _, losses = reference()
    job = launch(FINETUNE, ranks, *FLAGS, "--parallel", parallel)
    assert losses_of(job) == pytest.approx(losses, rel=1e-4)


@functools.cache
def all_reference_losses(dtype=None):
    """Those of the training, and then those of the evaluations after every fifth step."""
    evaluations = {}
    _, losses = gpt2_reference.finetune(
        MODEL,
        STORY.read_text("utf-8"),
        **SETTINGS,
        dtype=dtype,
        on_evaluation=evaluations.setdefault,
    )
    return np.array([*losses, evaluations[5], evaluations[10]])


def all_losses_of_the_main_job(launch, *flags):
    job = launch(FINETUNE, 2, *FLAGS, "--graph", "--micro-batches=2", "--eval-every=5", *flags)
    return np.array(losses_of(job) + eval_losses_of(job))


@pytest.mark.parametrize("parallel", ["dp", "tp", "zero"])
def test_the_main_job_follows_transformers(launch, parallel):
    losses = all_losses_of_the_main_job(launch, "--parallel", parallel)
    print("largest relative error", np.abs(losses / all_reference_losses() - 1).max())
    np.testing.assert_allclose(losses, all_reference_losses(), rtol=1e-4)


@pytest.mark.parametrize("parallel", ["dp", "tp", "zero"])
def test_in_bfloat16_the_main_job_is_as_close_as_autocast(launch, parallel):
    exact = all_reference_losses()
    losses = all_losses_of_the_main_job(launch, "--parallel", parallel, "--dtype", "bfloat16")
    ours, theirs = (np.abs(x - exact).max() for x in (losses, all_reference_losses(torch.bfloat16)))
    print("largest errors", ours, theirs)
    assert 1e-4 < ours <= 2 * theirs


@pytest.mark.parametrize(("parallel", "ranks"), SPLIT_LAYOUTS)
def test_with_dropout_every_layout_gives_the_losses_of_one_rank(launch, parallel, ranks):
    flags = [*FLAGS, "--dropout", 0.1]
    if not _one_rank_losses:
        _one_rank_losses.extend(losses_of(launch(FINETUNE, 1, *flags)))
    assert len(_one_rank_losses) == SETTINGS["steps"]
    assert _one_rank_losses != pytest.approx(reference()[1], rel=1e-2)
    job = launch(FINETUNE, ranks, *flags, "--parallel", parallel)
    assert losses_of(job) == pytest.approx(_one_rank_losses, rel=1e-4)


def test_transformers_loads_the_output_and_gets_the_same_logits_and_sample(launch, tmp_path):
    sampling = as_flags({"prompt": PROMPT, "top_k": 1, "sample_length": 12})
    job = launch(FINETUNE, 2, *FLAGS, *sampling, "--parallel", "tp", "--output", "tuned")

    tuned, report = GPT2LMHeadModel.from_pretrained(tmp_path / "tuned", output_loading_info=True)
    assert not any(report.values()), report
    text = STORY.read_text("utf-8")[-400:]
    tokens = AutoTokenizer.from_pretrained(tmp_path / "tuned")(text, return_tensors="pt").input_ids
    assert tokens[0].tolist() == AutoTokenizer.from_pretrained(MODEL)(text).input_ids
    launch(SAVE_LOGITS, 2, text, env=IMPORTS_EXAMPLE)
    expected, _ = reference()
    with torch.no_grad():
        loaded, trained = tuned(tokens, labels=tokens), expected(tokens, labels=tokens)
    ours = torch.from_numpy(np.load(tmp_path / "logits.npy"))
    torch.testing.assert_close(ours, loaded.logits, rtol=1e-4, atol=1e-3)
    # Two trainings are compared by their loss. Their logits drift together, which softmax ignores:
    # after these steps PyTorch's own are 1e-3, relative, from those that it gets in float64.
    assert loaded.loss.item() == pytest.approx(trained.loss.item(), rel=1e-4)
    assert sample_of(job) == gpt2_reference.greedy_sample(expected, MODEL, PROMPT, 12)
