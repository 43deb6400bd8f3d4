"""examples/bert/finetune.py on a tiny model, against what record_bert.py got from PyTorch."""

import json
import re
import shutil

import pytest

from examples.bert_jobs import FINETUNE, RECORDED, TINY, tiny_flags
from examples.gpt2_jobs import losses_of

EXPECTED = RECORDED["losses"]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(1, ["--micro-batches=1", "--no-recompute"]), (3, ["--micro-batches=3"])],
)
def test_any_ranks_and_micro_batches_give_the_losses_of_pytorch(launch, ranks, flags):
    job = launch(FINETUNE, ranks, *tiny_flags(), *flags)
    assert losses_of(job) == pytest.approx(EXPECTED, rel=1e-5)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_stays_within_two_percent(launch, precision):
    losses = losses_of(launch(FINETUNE, 2, *tiny_flags(precision=precision)))
    assert losses == pytest.approx(EXPECTED, rel=0.02)
    assert losses != pytest.approx(EXPECTED, rel=1e-5)


def test_the_memory_log_comes_once_and_names_tensors_by_module(launch):
    log = launch(FINETUNE, 2, *tiny_flags(steps=1, memory_log=3)).stderr
    assert log.count("live at the peak") == 1
    assert re.search(r"order \d+ +model\.blocks\.1\.up-", log)
    assert re.search(r"checkpoint model\.blocks\.0 keeps \d+ tensors", log)


def test_the_output_is_a_model_that_has_learnt(launch):
    job = launch(FINETUNE, 2, *tiny_flags(output="tuned"))
    assert losses_of(job) == pytest.approx(EXPECTED, rel=1e-5)
    [loss] = losses_of(launch(FINETUNE, 1, *tiny_flags(model="tuned", steps=1)))
    assert loss < 0.9 * EXPECTED[0]


@pytest.mark.parametrize(
    ("flags", "edit", "phrase"),
    [
        ({"sequence": 2}, None, "no room between [CLS] and [SEP]"),
        ({"sequence": 25}, None, "24 positions"),
        ({"text": "short.txt"}, None, "has 2 tokens, and --sequence 22 needs 20"),
        ({}, ("config.json", {"model_type": "gpt2"}), 'must be "bert"'),
        ({}, ("config.json", {"num_hidden_layers": 3}), "lacks bert.encoder.layer.2."),
        ({}, ("config.json", {"num_attention_heads": 5}), "num_attention_heads 5"),
        ({}, ("config.json", {"pad_token_id": 999}), "pad_token_id is 999"),
        ({}, ("tokenizer.json", {"added_tokens": []}), "lacks one of [CLS], [SEP], [MASK]"),
    ],
)
def test_bad_input_ends_the_job_with_one_line(launch, tmp_path, flags, edit, phrase):
    folder = shutil.copytree(TINY, tmp_path / "model")
    (tmp_path / "short.txt").write_text("The rope")
    if edit:
        path = folder / edit[0]
        path.write_text(json.dumps(json.loads(path.read_bytes()) | edit[1]))
    job = launch(FINETUNE, 1 if edit else 2, *tiny_flags(model=folder, **flags), check=False)
    assert (job.returncode, job.stdout) == (1, "")
    [message] = job.stderr.splitlines()
    assert phrase in message
