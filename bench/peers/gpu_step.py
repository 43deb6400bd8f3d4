"""The time of a training step on a GPU, for the GPU bundle. It warms up, says so, and starts its
clock when its input ends."""

import argparse
import importlib
import json
import math
import statistics
import sys
import time

import models

WARM_STEPS, ROUNDS, ROUND_SECONDS = 4, 5, 0.2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("side", choices=("plait", "torch", "torch.compile"))
parser.add_argument("model", choices=("gpt2", "resnet50"))
parser.add_argument("batch", type=int)
parser.add_argument("dtype", choices=("float32", "bfloat16"))
parser.add_argument("--small", action="store_true", help="a tiny model, and PyTorch on the CPU")
args = parser.parse_args()

is_plait = args.side == "plait"
fw = importlib.import_module("plait" if is_plait else "torch")
device, dtype = "cpu" if args.small and not is_plait else "cuda", getattr(fw, args.dtype)


def workload():
    """A model, its optimizer and a batch."""
    fw.manual_seed(0)
    fused = {} if is_plait else {"fused": True}
    if args.model == "gpt2":
        sizes = (1, 16, 2, 8, 67) if args.small else (12, 768, 12, 1024, 50257)
        model = models.gpt2(fw, *sizes).to(device).to(dtype)
        batch = [fw.randint(sizes[4], (args.batch, sizes[3])).to(device) for _ in range(2)]
        return model, fw.optim.AdamW(model.parameters(), lr=1e-4, **fused), batch
    model = models.resnet(fw, *(((1, 1), 2) if args.small else ())).to(device)
    for layer in model.modules():
        if isinstance(layer, fw.nn.Conv2d | fw.nn.Linear):  # batch norm stays in float32
            layer.to(dtype)
    side = 16 if args.small else 224
    batch = fw.randn(args.batch, 3, side, side).to(dtype), fw.randint(1000, (args.batch,))
    optimizer = fw.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, **fused)
    return model, optimizer, [each.to(device) for each in batch]


def eager_step(wrap=lambda model: model):
    model, optimizer, batch = workload()
    forward = wrap(model)

    def step():
        optimizer.zero_grad()
        loss = forward(*batch)
        loss.backward()
        optimizer.step()
        return loss

    return step


def graph_step():
    model, optimizer, batch = workload()

    def build(*inputs):
        loss = model(*inputs)
        loss.backward()
        return loss

    graph = fw.nn.Graph.trace(build)
    graph.model = model
    graph.add_optimizer(optimizer)
    return lambda: graph(*batch)


def seconds_each(step, count):
    start = time.perf_counter()
    for _ in range(count):
        loss = step()
    value = loss.item()
    if device == "cuda":
        fw.cuda.synchronize()
    seconds = (time.perf_counter() - start) / count
    if not math.isfinite(value):
        sys.exit(f"the loss is {value}")
    return seconds


def say(message):
    print("@" + json.dumps(message), flush=True)


if is_plait:
    steps = {"plait graph": graph_step(), "plait eager": eager_step()}
else:
    # plait's float32 is never TF32, so both sides do the same arithmetic.
    fw.backends.cudnn.allow_tf32 = fw.backends.cuda.matmul.allow_tf32 = False
    backend = "aot_eager" if args.small else "inductor"
    if args.side == "torch":
        steps = {"torch eager": eager_step()}
    else:
        steps = {"torch.compile": eager_step(lambda model: fw.compile(model, backend=backend))}
for step in steps.values():
    seconds_each(step, WARM_STEPS)
say({"ready": {} if is_plait else {"torch": str(fw.__version__)}})
sys.stdin.read()
for name, step in steps.items():
    count = 1 if args.small else math.ceil(ROUND_SECONDS / seconds_each(step, WARM_STEPS))
    say({name: 1e3 * statistics.median(seconds_each(step, count) for _ in range(ROUNDS))})
