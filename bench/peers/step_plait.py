"""A training step's time and peak memory under plait, as JSON from rank 0.

Usage: step_plait.py WORKLOAD dp|tp graph|eager|ddp
"""

import json
import sys
from functools import partial

import models
import workloads
from timing import median_us, peak_resident_mib

import plait as flow
from plait.sbp import broadcast, split

name, layout, way = sys.argv[1:]
everywhere, ranks = flow.placement.all("cpu"), flow.env.get_world_size()
model, rows = workloads.build_model(flow, name), workloads.global_batch(name, ranks)
if way == "ddp":
    model = flow.nn.parallel.DistributedDataParallel(model)
    batch = workloads.make_batch(flow, name, rows // ranks)
else:
    axes = models.SPLIT_AXES if layout == "tp" else {}
    flow.shard(model, everywhere, {pattern: split(axis) for pattern, axis in axes.items()})
    sbp = broadcast if layout == "tp" else split(0)
    batch = workloads.make_batch(flow, name, rows, placement=everywhere, sbp=sbp)
optimizer = workloads.make_optimizer(flow, name, model)

step = partial(workloads.eager_step, model, optimizer, batch)
if way == "graph":
    graph = flow.nn.Graph.trace(lambda *inputs: model(*inputs).backward())
    graph.add_optimizer(optimizer)
    step = partial(graph, *batch)

time = median_us(step, workloads.calls_per_round(name), flow.comm.barrier)
memory = flow.tensor([peak_resident_mib()]).to_global(everywhere, split(0)).max().item()
if flow.env.get_rank() == 0:
    print(json.dumps({"ms": time / 1e3, "MiB": memory}))
