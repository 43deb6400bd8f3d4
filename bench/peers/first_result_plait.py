"""Seconds from a GPT of models.py to its first result as a graph. Arguments: its size, and a file.

It loads the plan from the file if that exists, and otherwise compiles it and saves it there.
"""

import os
import sys
import time

import models

import plait as flow


class Forward(flow.nn.Graph):
    def __init__(self, model):
        super().__init__(enable_get_runtime_state_dict=True)
        self.model = model

    def build(self, tokens):
        return self.model(tokens, tokens)


name, file = sys.argv[1:3]
layers, width, heads, seq, batch, vocab = models.GPT_SIZES[name]
graph = Forward(models.gpt(flow, layers, width, heads, seq, vocab))
tokens = flow.zeros(batch, seq, dtype=flow.int64)
start = time.perf_counter()
if os.path.exists(file):
    graph.load_runtime_state_dict(flow.load(file), warmup_with_run=False)
graph(tokens).item()
print(time.perf_counter() - start)
flow.save(graph.runtime_state_dict(with_eager=False), file)
