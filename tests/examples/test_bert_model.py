"""The model, loader and masks of examples/bert, with no graph, against record_bert.py's values."""

import json
import runpy
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from examples.bert_jobs import RECORDED, TINY
from examples.gpt2_jobs import ROOT, TEXT, losses_of

TRAIN_EAGERLY = """
    import json, sys
    from pathlib import Path
    from bert import masking, model, pretrained
    import plait as flow

    source, run = pretrained.Pretrained(Path(sys.argv[1])), json.loads(sys.argv[3])
    text, ranks = source.tokenizer.encode(Path(sys.argv[2]).read_text()), flow.placement.all("cpu")
    bert = flow.shard(model.BERT(source.config), ranks)
    source.load(bert)
    optimizer = flow.optim.AdamW(bert.parameters(), run["lr"])
    for step in range(run["steps"]):
        sizes = {"step": step, "batch": run["batch"], "sequence": run["sequence"], "seed": 0}
        batch = masking.batch_at(text, source.specials, source.config.vocabulary, **sizes)
        with flow.comm.trace() as forward:
            loss = bert(*(flow.tensor(x, placement=ranks, sbp=flow.sbp.split(0)) for x in batch))
        assert all(event.nbytes <= 8 for event in forward.events), forward
        loss.backward()
        flow.nn.utils.clip_grad_norm_(bert.parameters(), run["clip"])
        optimizer.step()
        optimizer.zero_grad()
        value = loss.item()
        if flow.env.get_rank() == 0:
            print("step", step, "loss", value)
"""


@pytest.fixture
def eager_losses(launch):
    def run(folder, ranks):
        flags, env = json.dumps(RECORDED["flags"]), {"PYTHONPATH": str(ROOT / "examples")}
        return losses_of(launch(TRAIN_EAGERLY, ranks, folder, TEXT, flags, env=env))

    return run


def test_an_uneven_batch_gives_the_losses_of_pytorch_and_sends_no_activation(eager_losses):
    assert eager_losses(TINY, 3) == pytest.approx(RECORDED["losses"], rel=1e-5)


def test_a_folder_in_the_form_of_the_original_bert_loads(eager_losses, tmp_path):
    """Its norms have gamma and beta, it has a second head, and its tokenizer is a list of words."""
    folder = shutil.copytree(TINY, tmp_path / "model")
    weights = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): each
        for name, each in load_file(TINY / "model.safetensors").items()
    }
    weights["cls.predictions.decoder.weight"] = weights["bert.embeddings.word_embeddings.weight"]
    weights |= dict.fromkeys(["bert.pooler.dense.bias", "cls.seq_relationship.bias"], np.ones(2))
    save_file(weights, folder / "model.safetensors")
    vocab = json.loads((TINY / "tokenizer.json").read_bytes())["model"]["vocab"]
    (folder / "vocab.txt").write_text("".join(f"{w}\n" for w in sorted(vocab, key=vocab.get)))
    (folder / "tokenizer.json").unlink()
    assert eager_losses(folder, 1) == pytest.approx(RECORDED["losses"], rel=1e-5)


def test_masks_hide_the_shares_that_bert_was_trained_with(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    masking = runpy.run_path(str(ROOT / "examples" / "bert" / "masking.py"))
    text, specials = np.arange(10, 50_010), masking["Specials"](start=1, end=2, mask=3)
    tokens, places, targets = masking["batch_at"](
        text, specials, 10**6, step=0, batch=500, sequence=102, seed=2**62
    )
    assert places.shape == (500, 15)
    assert (np.diff(np.sort(places)) > 0).all()
    shown = np.take_along_axis(tokens, places, 1)
    assert (shown == 3).mean() == pytest.approx(0.8, abs=0.02)
    assert (shown == targets).mean() == pytest.approx(0.1, abs=0.02)
    assert (tokens[:, [0, -1]] == [1, 2]).all()
    np.put_along_axis(tokens, places, targets, 1)
    np.testing.assert_array_equal(tokens[:, 1:-1].ravel(), text)
