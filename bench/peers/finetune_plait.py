"""A step of examples/gpt2/finetune.py. Arguments: model, batch, sequence, layout."""

import json
import sys
from pathlib import Path

from timing import median_us, peak_resident_mib

import plait as flow

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "gpt2"))
import layouts
from common import hub
from common.step import Step
from pretrained import Pretrained

name, batch, sequence, mode = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
layout = layouts.choose(mode)
source = Pretrained(hub.locate(name))
model = layout.build(source.config)
source.load(model)
optimizer = flow.optim.AdamW(model.parameters(), lr=5e-5)
tokens = flow.randint(
    source.config.vocabulary, (batch, sequence), placement=layout.placement, sbp=layout.batch
)

step = Step(model, optimizer, 1.0)
time = median_us(lambda: step(tokens, tokens).item(), 1, flow.comm.barrier)
peaks = flow.tensor([peak_resident_mib()]).to_global(flow.placement.all("cpu"), flow.sbp.split(0))
memory = peaks.max().item()
if flow.env.get_rank() == 0:
    print(json.dumps({"step (ms)": time / 1e3, "peak memory a rank (MiB)": memory}))
