"""Bad input to finetune.py ends a job of several ranks with one clear message."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from examples.gpt2_jobs import FINETUNE, TEXT, TINY, tiny_flags

WEIGHTS = "model/model.safetensors"


@pytest.fixture
def refused(launch, tmp_path, monkeypatch):
    """Runs on the copy of the tiny model in ./model, and checks the message."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(TINY, "model")

    def run(*phrases, extra=(), env=None, **changes):
        flags = tiny_flags(**{"model": "model", **changes})
        job = launch(FINETUNE, 2, *flags, *extra, env=env, check=False)
        assert job.returncode != 0
        assert job.stdout == ""
        [message] = job.stderr.splitlines()
        for phrase in phrases:
            assert phrase in message

    return run


@pytest.mark.parametrize(
    ("name", "kept", "phrase"),
    [
        ("model.safetensors", None, "missing"),
        ("model.safetensors", 100, "truncated"),
        ("model.safetensors", -4, "truncated"),
        ("config.json", None, "No such file"),
        ("config.json", 50, "not valid JSON"),
        ("tokenizer.json", None, "missing"),
        ("tokenizer.json", 50, "not a valid tokenizer"),
    ],
)
def test_a_missing_or_truncated_file(refused, tmp_path, name, kept, phrase):
    path = tmp_path / "model" / name
    if kept is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:kept])
    refused(f"model/{name}", phrase)


@pytest.mark.parametrize(
    ("change", "phrases"),
    [
        ({"n_layer": 3}, [WEIGHTS, "lacks h.2.ln_1.weight and 11 more"]),
        ({"n_layer": 1}, [WEIGHTS, "has h.1."]),
        ({"vocab_size": 300}, [WEIGHTS, "wte.weight", "[281, 12]", "[300, 12]"]),
        ({"n_head": 5}, ["config.json", "n_head 5"]),
        ({"model_type": "bert"}, ["config.json", "bert", "gpt2"]),
    ],
)
def test_a_configuration_that_does_not_fit(refused, tmp_path, change, phrases):
    path = tmp_path / "model" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    refused(*phrases)


def test_a_transposed_matrix_is_refused_although_its_size_fits(refused):
    weights, name = load_file(TINY / "model.safetensors"), "transformer.h.1.attn.c_attn.weight"
    save_file(weights | {name: weights[name].T.copy()}, WEIGHTS)
    refused(WEIGHTS, name, "[36, 12]", "[12, 36]")


def test_a_head_that_is_not_tied(refused):
    weights = load_file(TINY / "model.safetensors")
    save_file(weights | {"lm_head.weight": np.ones((281, 12), "f")}, WEIGHTS)
    refused(WEIGHTS, "lm_head.weight", "tied")


@pytest.mark.parametrize(
    ("content", "phrases"),
    [
        (None, ["No such file"]),
        (b"", ["empty"]),
        (b"\xef\xbb\xbf \r\n", ["empty"]),
        (b"Rope.", ["too short", "--sequence 16"]),
        (TEXT.read_text("utf-8").encode("cp1252"), ["--encoding"]),
        (TEXT.read_text("utf-8").encode("utf-16"), ["--encoding"]),
        (b"rope\0\1\2\3" * 50, ["NUL", "--encoding"]),
    ],
    ids=["missing", "empty", "blank", "short", "cp1252", "utf-16", "binary"],
)
def test_a_bad_text(refused, tmp_path, content, phrases):
    if content is not None:
        (tmp_path / "mine.txt").write_bytes(content)
    refused("mine.txt", *phrases, text="mine.txt")


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--stesp", "3"], "--stesp"),
        (["--parallel", "ep"], "--parallel"),
        (["--micro-batches", "2"], "needs --graph"),
        (["--dtype", "int8"], "--dtype"),
        (["--lr", "nan"], "--lr"),
        (["--batch", "0"], "--batch"),
        (["--batch", str(2**62)], "does not fit in memory"),
        (["--sequence", "25"], "24 positions"),
        (["--encoding", "klingon"], "--encoding klingon"),
        (["--parallel", "dp+tp", "--tp-size", "3"], "--tp-size"),
        (["--model", "./nowhere"], "no such folder"),
        (["--output", "model/config.json/tuned"], "cannot write in --output"),
    ],
)
def test_a_bad_flag(refused, flags, phrase):
    refused(phrase, extra=flags)


def test_a_name_that_cannot_be_fetched(refused, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    refused("someone/nothing", "Hugging Face", model="someone/nothing", env=offline)


def test_a_missing_extra_says_what_to_install(refused, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['tokenizers'] = None\n")
    refused("tokenizers", "plait[examples]", env={"PYTHONPATH": str(tmp_path)})


def test_a_run_that_diverges_stops_and_saves_nothing(launch, tmp_path):
    job = launch(FINETUNE, 2, *tiny_flags(lr=1e30, output="tuned"), check=False)
    assert job.returncode != 0
    assert job.stderr.count("smaller --lr") == 1
    assert "Traceback" not in job.stderr
    assert list((tmp_path / "tuned").iterdir()) == []


def test_help_is_shown_once(launch):
    job = launch(FINETUNE, 3, "--help")
    assert job.stdout.count("usage:") == 1
    assert "--parallel {dp,tp,zero,dp+tp,pp}" in job.stdout
    assert job.stderr == ""
