"""The real bert-base-uncased as a graph, against transformers on one process."""

import functools

import pytest
import torch
from transformers import AutoTokenizer, BertForMaskedLM

from examples import bert_reference
from examples.bert_jobs import FINETUNE
from examples.gpt2_jobs import EXAMPLE, as_flags, losses_of

MODEL, STORY = "google-bert/bert-base-uncased", EXAMPLE / "ropewalk.txt"
SETTINGS = {"steps": 4, "batch": 4, "sequence": 32, "lr": 5e-5, "clip": 1.0}
FLAGS = as_flags({"model": MODEL, "text": STORY, **SETTINGS})


@functools.cache
def reference():
    return bert_reference.finetune(MODEL, STORY.read_text("utf-8"), **SETTINGS)


def test_float32_gives_the_losses_and_the_model_of_transformers(launch, tmp_path):
    expected, losses = reference()
    job = launch(FINETUNE, 2, *FLAGS, "--precision", "float32", "--output", "tuned")
    assert losses_of(job) == pytest.approx(losses, rel=1e-4)

    tuned, report = BertForMaskedLM.from_pretrained(tmp_path / "tuned", output_loading_info=True)
    assert not any(report.values()), report
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tuned")
    tokens = tokenizer(STORY.read_text("utf-8")[-400:], return_tensors="pt").input_ids
    with torch.no_grad():
        ours, theirs = (each(tokens, labels=tokens).loss.item() for each in (tuned, expected))
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_the_default_precision_stays_within_two_percent(launch):
    assert losses_of(launch(FINETUNE, 1, *FLAGS)) == pytest.approx(reference()[1], rel=0.02)
