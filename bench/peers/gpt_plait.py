"""The step time of a GPT of models.py under plait. Arguments: its size, dp or tp, and "graph"."""

import json
import sys

import models
from timing import median_us

import plait as flow
from plait.sbp import broadcast, split

name, mode, *as_graph = sys.argv[1:]
everywhere = flow.placement.all("cpu")
layers, width, heads, seq, batch, vocab = models.GPT_SIZES[name]
rules = {pattern: split(axis) for pattern, axis in models.SPLIT_AXES.items() if mode == "tp"}
model = flow.shard(models.gpt(flow, layers, width, heads, seq, vocab), everywhere, rules)
tokens = flow.randint(
    vocab, (batch, seq), placement=everywhere, sbp=broadcast if mode == "tp" else split(0)
)
optimizer = flow.optim.AdamW(model.parameters(), lr=1e-3)


def step():
    optimizer.zero_grad()
    model(tokens, tokens).backward()
    optimizer.step()


graph = flow.nn.Graph.trace(lambda: model(tokens, tokens).backward())
graph.add_optimizer(optimizer)

time = median_us(graph if as_graph else step, 20 if name == "gpt-small" else 1, flow.comm.barrier)
if flow.env.get_rank() == 0:
    print(json.dumps({"step (ms)": time / 1e3}))
