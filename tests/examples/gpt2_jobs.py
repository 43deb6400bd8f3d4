"""What the tests of examples/gpt2 share."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "gpt2"
FINETUNE = EXAMPLE / "finetune.py"
DATA = Path(__file__).with_name("data")
TINY, TEXT = DATA / "tiny-gpt2", DATA / "text.txt"
RECORDED = json.loads((DATA / "recorded.json").read_text())
IMPORTS_EXAMPLE = {"PYTHONPATH": f"{EXAMPLE}:{EXAMPLE.parent}"}

# Every test has a batch of 4, which is uneven on 3 ranks.
SPLIT_LAYOUTS = [("dp", 2), ("tp", 2), ("zero", 2), ("dp", 3), ("dp+tp", 4), ("pp", 2)]
LAYOUTS = [("dp", 1), *SPLIT_LAYOUTS]


def as_flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def tiny_flags(**changes):
    """The flags of the recorded run."""
    recorded = {"model": TINY, "text": TEXT, "sample_length": 0, **RECORDED["finetune"]["flags"]}
    return as_flags(recorded | changes)


def losses_of(job):
    return [float(each) for each in re.findall(r"^step \d+ loss (\S+)$", job.stdout, re.MULTILINE)]


def eval_losses_of(job):
    return [float(each) for each in re.findall(r"^step \d+ eval loss (\S+)$", job.stdout, re.M)]


def sample_of(job):
    _, sample = job.stdout.split("sample:\n")
    return sample.removesuffix("\n")
