"""What sharing and saved plans spare GPT-2: memory, compile time, and the wait for a result."""

from __future__ import annotations

import argparse
import gc
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from packing_plans import ROOT, tokens

import plait as flow
from plait import Tensor, nn
from plait.nn.graph import _saving, _training

SIZES = {  # Of GPT-2's Config, of models.py's GPT, and the rounds for a median.
    "full": ((50257, 1024, 768, 3072, 12, 12), "gpt-medium", 31),
    "tiny": ((500, 1024, 48, 192, 2, 4), "gpt-small", 1),
}
KINDS: dict[str, dict[str, float] | None] = {  # The optimizer's settings, if it has one.
    "training step": {"clip_grad_max_norm": 1.0},  # That of the example, and of graphs.py.
    "training step without clipping": {},
    "forward pass": None,
}
LENGTHS = [16, 32, 64, 96, 128, 192, 256, 512]


class Step(nn.Graph):
    """The next token's logits, or with an optimizer a training step."""

    def __init__(self, model: Any, optimizer: flow.optim.Optimizer | None = None) -> None:
        super().__init__(enable_get_runtime_state_dict=True)
        self.model = model
        if optimizer is not None:
            self.add_optimizer(optimizer)

    def build(self, batch: Tensor) -> Any:
        start = time.thread_time()
        if self.training:
            (result := self.model(batch, batch)).backward()
        else:
            result = self.model.logits(self.model.features(batch)[:, -1])
        self.build_seconds = time.thread_time() - start
        return result


def gpt2(size: str) -> Any:
    source = import_module("model")
    return source.GPT2(source.Config(*SIZES[size][0]))


def print_peak_resident(size: str, lengths: list[int]) -> None:
    model = gpt2(size)
    model.initialize()
    graphs = [Step(model) for _ in lengths]
    graphs[0].enable_shared()
    for graph, length in zip(graphs, lengths, strict=True):
        if graph is not graphs[0]:
            graph.share_from(graphs[0])
        graph(tokens(1, length))
    for graph, length in zip(graphs, lengths, strict=True):
        graph(tokens(1, length))
    print(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def run(command: list[Any], **environment: str) -> list[float]:
    """The numbers that it prints, and then the seconds that the whole process takes."""
    start = time.perf_counter()
    output = subprocess.check_output(list(map(str, command)), env=os.environ | environment)
    return [*map(float, output.split()), time.perf_counter() - start]


def report_memory(size: str) -> None:
    every, largest = (
        run([sys.executable, __file__, "--size", size, "--resident", *lengths])[0] / 1024
        for lengths in (LENGTHS, LENGTHS[-1:])
    )
    print(
        f"resident with {len(LENGTHS)} shapes: {every:.0f} MiB; with the largest alone "
        f"{largest:.0f} MiB; {every / largest:.3f} of it (target: 1.05)"
    )


def seconds_of(work: Callable[[], object]) -> float:
    gc.collect()  # Or a full collection, which is as long as a compile, lands in any one of them.
    start = time.thread_time()
    work()
    return time.thread_time() - start


def graphs_of(size: str, kind: str, count: int) -> list[Step]:
    """On one model and optimizer."""
    model = gpt2(size)
    optimizer = None
    if (settings := KINDS[kind]) is not None:
        optimizer = flow.optim.AdamW([{"params": list(model.parameters()), **settings}])
    return [Step(model, optimizer) for _ in range(count)]


def load_time(holder: Step, saved: Any) -> float:
    # The optimizer's state counts as weights, so the holder has it already.
    for optimizer in holder._parts.optimizers:
        for parameter in optimizer._parameters():
            names = ("exp_avg", "exp_avg_sq")
            optimizer.state[parameter] = {name: flow.empty_like(parameter) for name in names}
    return seconds_of(lambda: holder.load_runtime_state_dict(saved, warmup_with_run=False))


def without_weights(graph: Step) -> dict[str, Any]:
    """Its runtime state dict as after one call, with no tensor in `states`."""
    plan = graph._latest
    assert plan is not None
    saved = _saving.without_values(plan)
    for update in plan.updates:
        update.count_step()
    if plan.updates:
        saved["training"] = _training.saved(graph._parts, has_updated=True)
    return saved


def compile_times(size: str, kind: str, length: int) -> tuple[list[float], Any]:
    """A first compile, a shared one and its `build`; and the first plan. No weight is touched."""
    base, sharer = graphs_of(size, kind, 2)
    batch, longer = tokens(4, length), tokens(4, length + 1)
    base.enable_shared()
    first = seconds_of(lambda: base._compile_ahead(batch))
    sharer.share_from(base)
    shared = seconds_of(lambda: sharer._compile_ahead(longer))
    return [first, shared, sharer.build_seconds], without_weights(base)


def times_in_new_processes(size: str, kind: str) -> list[float]:
    """One compiles and shares. Another, which compiles nothing, loads."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--size", size, "--kind", kind]
        file = Path(folder, "plan")
        return run([*command, "--save", file])[:-1] + run([*command, "--load", file])[:-1]


def times_in_this_process(size: str, kind: str, length: int) -> list[float]:
    times, saved = compile_times(size, kind, length)
    return [*times, load_time(graphs_of(size, kind, 1)[0], saved)]


def report_compiles(size: str) -> None:
    rounds, lengths = range(SIZES[size][2]), itertools.count(130, 2)
    for kind in KINDS:
        times = {
            "in new processes": [times_in_new_processes(size, kind) for _ in rounds],
            # New lengths each time, since ops remember the shapes that they have seen.
            "after other compiles": [
                times_in_this_process(size, kind, next(lengths)) for _ in rounds
            ],
        }
        for where, rows in times.items():
            # Shares are taken within a round, since the host's speed drifts.
            shares = [(first, *(part / first for part in parts)) for first, *parts in rows]
            first, shared, build, load = map(statistics.median, zip(*shares, strict=True))
            print(
                f"GPT-2's {kind}, {where}: the first compile takes {first * 1e3:.1f} ms, a shared "
                f"one {shared:.2f} of it (target: 0.5; build alone {build:.2f}), "
                f"a load {load:.2f} (0.2)"
            )


def report_first_results(size: str) -> None:
    peers, name = ROOT / "bench" / "peers", SIZES[size][1]
    with tempfile.TemporaryDirectory() as folder:
        ours = [sys.executable, peers / "first_result_plait.py", name, Path(folder, "plan")]
        torch = [ROOT / ".peers" / "bin" / "python", peers / "first_result_torch.py", name]
        rows = {"plait, compiling": run(ours), "plait, from a saved plan": run(ours)}
        for cache in ("cold", "warm"):
            rows[f"torch.compile, {cache} cache"] = run(torch, TORCHINDUCTOR_CACHE_DIR=folder)
    for label, (result, process) in rows.items():
        print(f"first result of {name}, {label}: {result:.3f} s; whole process {process:.2f} s")


def main() -> None:
    reports = {"memory": report_memory, "compiles": report_compiles, "first": report_first_results}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=reports)
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--resident", type=int, nargs="+", help=argparse.SUPPRESS)
    parser.add_argument("--kind", choices=KINDS, help=argparse.SUPPRESS)
    parser.add_argument("--save", help=argparse.SUPPRESS)
    parser.add_argument("--load", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.save:
        times, saved = compile_times(args.size, args.kind, 128)
        flow.save(saved, args.save)
        return print(*times)
    if args.load:
        return print(load_time(graphs_of(args.size, args.kind, 1)[0], flow.load(args.load)))
    if args.resident:
        return print_peak_resident(args.size, args.resident)
    for name in [args.only] if args.only else reports:
        reports[name](args.size)


if __name__ == "__main__":
    main()
