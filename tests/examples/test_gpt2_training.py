"""examples/gpt2 on a tiny model, against what record.py got from PyTorch."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from examples.gpt2_jobs import (
    DATA,
    EXAMPLE,
    FINETUNE,
    IMPORTS_EXAMPLE,
    LAYOUTS,
    RECORDED,
    ROOT,
    SPLIT_LAYOUTS,
    TEXT,
    TINY,
    losses_of,
    sample_of,
    tiny_flags,
)

EXPECTED = RECORDED["finetune"]
# A rank then has no heads, no sequence of the batch, or no block.
WITH_EMPTY_REGIONS = [("tp", 4), ("zero", 5), ("pp", 4)]
_one_rank_jobs = {}


@pytest.fixture
def tiny_copy(tmp_path):
    return shutil.copytree(TINY, tmp_path / "model")


@pytest.mark.parametrize(("parallel", "ranks"), LAYOUTS + WITH_EMPTY_REGIONS)
def test_every_layout_gives_the_losses_and_weights_of_pytorch(launch, tmp_path, parallel, ranks):
    job = launch(FINETUNE, ranks, *tiny_flags(parallel=parallel, output="tuned"))
    assert losses_of(job) == pytest.approx(EXPECTED["losses"], rel=1e-5)

    saved = load_file(tmp_path / "tuned" / "model.safetensors")
    wanted = load_file(DATA / "tuned.safetensors")
    assert saved.keys() == {f"transformer.{name}" for name in wanted}
    for name, weight in wanted.items():
        ours = saved[f"transformer.{name}"]
        if name.endswith("c_attn.bias"):
            # Softmax ignores the keys' bias. Its gradient is rounding noise, which Adam follows.
            ours, weight = ours.reshape(3, -1)[::2], weight.reshape(3, -1)[::2]
        np.testing.assert_allclose(ours, weight, atol=1e-4, err_msg=name, strict=True)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        assert json.loads((tmp_path / "tuned" / name).read_bytes()) == json.loads(
            (TINY / name).read_bytes()
        )


@pytest.mark.parametrize(("parallel", "ranks"), SPLIT_LAYOUTS)
def test_dropout_and_the_sample_do_not_depend_on_the_layout(launch, parallel, ranks):
    flags = tiny_flags(dropout=0.2, seed=7, sample_length=30)
    if "dropout" not in _one_rank_jobs:
        _one_rank_jobs["dropout"] = launch(FINETUNE, 1, *flags)
    alone, job = _one_rank_jobs["dropout"], launch(FINETUNE, ranks, *flags, "--parallel", parallel)
    assert losses_of(alone) != pytest.approx(EXPECTED["losses"], rel=1e-2)
    assert losses_of(job) == pytest.approx(losses_of(alone), rel=1e-5)
    assert len(losses_of(job)) == len(EXPECTED["losses"])
    assert sample_of(job) == sample_of(alone)


@pytest.mark.parametrize("greedy", [{"top_k": 1}, {"temperature": 0}, {"temperature": 1e-300}])
def test_a_greedy_sample_is_that_of_transformers(launch, greedy):
    flags = tiny_flags(
        parallel="tp", steps=0, prompt=EXPECTED["prompt"], sample_length=12, **greedy
    )
    assert sample_of(launch(FINETUNE, 2, *flags)) == EXPECTED["greedy"]


def test_top_k_draws_the_likeliest_tokens_as_often_as_their_logits_say(launch):
    script = """
        import sys
        from pathlib import Path
        import layouts, pretrained, sampling
        import plait as flow

        layout, source = layouts.choose("tp"), pretrained.Pretrained(Path(sys.argv[1]))
        model = layout.build(source.config)
        source.load(model)
        flow.manual_seed(0)
        prompt = source.tokenizer.encode(sys.argv[2]).tolist()
        drawn = [sampling.generate(model, layout, prompt, 1, 3, 0.25)[-1] for _ in range(400)]
        if flow.env.get_rank() == 0:
            print(drawn)
    """
    drawn = json.loads(launch(script, 2, TINY, EXPECTED["prompt"], env=IMPORTS_EXAMPLE).stdout)
    tokens, weights = EXPECTED["top"]["tokens"], np.exp(np.array(EXPECTED["top"]["logits"]) / 0.25)
    assert set(drawn) == set(tokens)
    shares = [drawn.count(token) / len(drawn) for token in tokens]
    assert shares == pytest.approx(weights / weights.sum(), abs=0.08)


@pytest.mark.parametrize(
    ("codec", "newline", "flags"),
    [
        ("utf-8-sig", "\n", []),
        ("utf-8", "\r\n", []),
        ("utf-16", "\r\n", ["--encoding", "utf-16"]),
        ("utf-16-be", "\n", ["--encoding", "utf-16-be"]),
        ("utf-8-sig", "\r", ["--encoding", "utf-8"]),
        ("cp1252", "\r\n", ["--encoding", "cp1252"]),
    ],
)
def test_a_text_trains_alike_however_it_was_saved(launch, tmp_path, codec, newline, flags):
    (tmp_path / "text.txt").write_text(TEXT.read_text("utf-8"), codec, newline=newline)
    job = launch(FINETUNE, 1, *tiny_flags(text="text.txt"), *flags)
    assert losses_of(job) == pytest.approx(EXPECTED["losses"], rel=1e-5)


def test_a_folder_in_the_form_of_the_original_gpt2_loads(launch, tiny_copy):
    """It has no prefix, its masks are stored, and its tokenizer is in two files."""
    weights = load_file(TINY / "model.safetensors")
    weights = {name.removeprefix("transformer."): each for name, each in weights.items()}
    weights |= {f"h.{i}.attn.bias": np.tri(24, dtype="f")[None, None] for i in range(2)}
    save_file(weights, tiny_copy / "model.safetensors")
    pairs = json.loads((TINY / "tokenizer.json").read_bytes())["model"]
    merges = "".join(f"{left} {right}\n" for left, right in pairs["merges"])
    (tiny_copy / "vocab.json").write_text(json.dumps(pairs["vocab"]))
    (tiny_copy / "merges.txt").write_text(f"#version: 0.2\n{merges}", "utf-8")
    (tiny_copy / "tokenizer.json").unlink()

    job = launch(FINETUNE, 2, *tiny_flags(model=tiny_copy, parallel="tp"))
    assert losses_of(job) == pytest.approx(EXPECTED["losses"], rel=1e-5)


def test_sharded_weights_with_a_stored_head_load_and_can_be_saved_over(launch, tiny_copy):
    weights = load_file(TINY / "model.safetensors")
    save_file(weights, tiny_copy / "body.safetensors")
    save_file({"lm_head.weight": weights["transformer.wte.weight"]}, tiny_copy / "head.safetensors")
    weight_map = dict.fromkeys(weights, "body.safetensors") | {"lm_head.weight": "head.safetensors"}
    (tiny_copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (tiny_copy / "model.safetensors").unlink()

    first = launch(FINETUNE, 2, *tiny_flags(model=tiny_copy, output=tiny_copy, parallel="zero"))
    assert losses_of(first) == pytest.approx(EXPECTED["losses"], rel=1e-5)
    again = launch(FINETUNE, 1, *tiny_flags(model=tiny_copy, steps=1))
    assert losses_of(again)[0] < 0.9 * EXPECTED["losses"][0]


def test_a_name_is_found_in_the_hugging_face_cache(launch, tmp_path):
    repository, commit = tmp_path / "cache" / "models--someone--tiny", "c0ffee" * 6 + "c0de"
    shutil.copytree(TINY, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    job = launch(FINETUNE, 2, *tiny_flags(model="someone/tiny"), env=offline)
    assert losses_of(job) == pytest.approx(EXPECTED["losses"], rel=1e-5)


def test_the_demo_learns_and_speaks_once(launch):
    job = launch(EXAMPLE / "demo.py", 2, "--steps", 60, "--sample-length", 40)
    first, *_, last = losses_of(job)
    assert first == pytest.approx(np.log(256), rel=0.02)
    assert last < 0.7 * first
    assert job.stdout.count("step 1 loss") == 1
    assert "60/60" in job.stderr
    assert sample_of(job).startswith("The ropewalk")


@pytest.mark.parametrize(("parallel", "ranks"), [("local", 1), ("dp", 2), ("dp", 3), ("tp", 2)])
def test_a_gpt_written_for_pytorch_runs_unchanged(launch, parallel, ranks):
    script = """
        import json, sys
        import models
        import plait as flow
        from plait import safetensors

        mode, weights, run = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
        model, rows = models.gpt(flow, **run["sizes"]), flow.tensor(run["rows"])
        model.load_state_dict(safetensors.load_file(weights))
        if mode != "local":
            everywhere = flow.placement.all("cpu")
            splits = {name: flow.sbp.split(axis) for name, axis in models.SPLIT_AXES.items()}
            flow.shard(model, everywhere, splits if mode == "tp" else {})
            rows = rows.to_global(everywhere, flow.sbp.broadcast)
            rows = rows.to_global(sbp=flow.sbp.split(0)) if mode == "dp" else rows
        optimizer = flow.optim.AdamW(model.parameters(), lr=run["lr"])
        for step in range(run["steps"]):
            optimizer.zero_grad()
            loss = model(rows[:, :-1], rows[:, 1:])
            loss.backward()
            flow.nn.utils.clip_grad_norm_(model.parameters(), run["clip"])
            optimizer.step()
            value = loss.item()
            if flow.env.get_rank() == 0:
                print("step", step, "loss", value)
    """
    run, env = RECORDED["peer_gpt"], {"PYTHONPATH": str(ROOT / "bench" / "peers")}
    job = launch(script, ranks, parallel, DATA / "peer-gpt.safetensors", json.dumps(run), env=env)
    assert losses_of(job) == pytest.approx(run["losses"], rel=1e-5)
