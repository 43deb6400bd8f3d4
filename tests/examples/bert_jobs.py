"""What the tests of examples/bert share."""

import json

from examples.gpt2_jobs import DATA, ROOT, TEXT, as_flags

FINETUNE = ROOT / "examples" / "bert" / "finetune.py"
TINY = DATA / "tiny-bert"
RECORDED = json.loads((DATA / "recorded-bert.json").read_text())


def tiny_flags(**changes):
    """The flags of the recorded run."""
    recorded = {"model": TINY, "text": TEXT, "precision": "float32", **RECORDED["flags"]}
    return as_flags(recorded | changes)
