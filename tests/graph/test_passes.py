"""Each pass of the compiler, by the text of a small plan with and without it."""

import re

import plait as flow
from plait import nn
from plait.sbp import broadcast, split
from plait.utils.checkpoint import checkpoint
from support.on_ranks import as_test, scenario


def explained(build, x, *, trains=(), micro_batches=1, without=()):
    graph = nn.Graph.trace(build)
    if trains:
        graph.add_optimizer(flow.optim.SGD(trains, lr=1))
    graph.config.set_gradient_accumulation_steps(micro_batches)
    graph.config.disable_passes(*without)
    graph(x)
    return graph.explain()


def steps(text):
    """The op of each step, and what follows it."""
    return re.findall(r"^ +\d+  \S+:\d+ +(\S+) +(.*)$", text.partition("\nSteps of")[2], re.M)


def ops(text, *shown):
    return " ".join(op for op, _ in steps(text) if op in shown or not shown)


def results(text, op):
    """The names of its results, without their numbers."""
    return [re.sub(r"-\d+", "", rest.partition(":")[0]) for name, rest in steps(text) if name == op]


def chunk_bytes(text):
    row = text.partition("Memory of each rank")[2].splitlines()[2]
    return int(row.split()[4].replace(",", ""))


def test_unroll_micro_batches_repeats_the_body_and_updates_once():
    weight = nn.Parameter(flow.ones(16))

    def build(x):
        (x * weight).exp().mean().backward()

    text = explained(build, flow.ones(6, 16), trains=[weight], micro_batches=3)
    assert ops(text, "zeros", "exp", "add", "sgd") == "zeros exp add sgd"
    # The text shows the first micro-batch, from the cutting of its input on, and counts the rest.
    body = [op for op, _ in steps(text) if op not in ("zeros", "sgd")]
    assert text.endswith(f"and {2 * len(body)} steps of the other micro-batches")


def test_find_totals_first_makes_a_divisor_before_any_micro_batch():
    weight = nn.Parameter(flow.ones(16))

    def build(x):
        ((x * weight).exp().sum() / x.tanh().sum()).backward()

    text = explained(build, flow.ones(4, 16), trains=[weight], micro_batches=2)
    assert ops(text, "tanh", "exp").startswith("tanh tanh exp")
    assert results(text, "tanh")[:2] == ["tanh-first", "tanh/1-first"]


def test_drop_dead_steps_keeps_what_reaches_a_result_or_a_variable():
    state = flow.zeros(16)

    def build(x):
        x.exp().neg()
        state.add_(x.sin())
        return x.cos()

    assert ops(explained(build, flow.ones(16))) == "sin add cos"
    assert (
        ops(explained(build, flow.ones(16), without=["drop_dead_steps"])) == "exp neg sin add cos"
    )


def test_recompute_runs_a_checkpoint_again_in_the_backward_pass():
    weight = nn.Parameter(flow.ones(16))

    def build(x):
        checkpoint(lambda x: (x * weight).exp().sin(), x, use_reentrant=False).sum().backward()

    for without, expected in [([], ["exp", "exp-again"]), (["recompute"], ["exp"])]:
        text = explained(build, flow.ones(4, 16), trains=[weight], without=without)
        assert results(text, "exp") == expected


def test_work_in_place_gives_a_chain_of_elementwise_ops_one_block():
    def build(x):
        return x.exp().sin().cos() @ x

    x = flow.ones(64, 64)
    assert chunk_bytes(explained(build, x, without=["reuse_memory"])) == x.nbytes
    assert (
        chunk_bytes(explained(build, x, without=["reuse_memory", "work_in_place"])) == 3 * x.nbytes
    )


def test_reuse_memory_gives_a_dead_tensor_s_place_to_a_later_one():
    def build(x):
        return x @ x @ x @ x @ x @ x

    x = flow.ones(64, 64)
    assert chunk_bytes(explained(build, x)) == 2 * x.nbytes
    assert chunk_bytes(explained(build, x, without=["reuse_memory"])) == 4 * x.nbytes


@scenario(2)
def bucket_gradients_reduces_them_in_one_transfer():
    ranks = flow.placement.all("cpu")
    a, b = (nn.Parameter(flow.ones(16, placement=ranks, sbp=broadcast)) for _ in range(2))
    x = flow.ones(4, 16, placement=ranks, sbp=split(0))

    def build(x):
        (x * a * b).sum().backward()

    text = explained(build, x, trains=[a, b])
    assert ops(text, "all_reduce", "sgd") == "all_reduce sgd sgd"
    assert "with 1 more tensors" in text
    text = explained(build, x, trains=[a, b], without=["bucket_gradients"])
    assert ops(text, "all_reduce", "sgd") == "all_reduce all_reduce sgd sgd"


@scenario(2)
def interleave_stages_keeps_both_stages_at_work():
    first, last = (flow.placement("cpu", [rank]) for rank in (0, 1))
    a, b = (nn.Parameter(flow.ones(16, placement=each, sbp=broadcast)) for each in (first, last))
    x = flow.ones(6, 16, placement=first, sbp=broadcast)

    def build(x):
        loss = ((x * a).to_global(last) * b).mean()
        loss.backward()
        return loss

    def schedule(without):
        text = explained(build, x, trains=[a, b], micro_batches=3, without=without)
        return re.findall(r"^  \d +([FB]\d.*)$", text, re.M)

    assert schedule([]) == ["F0 F1 B0 F2 B1 B2", "F0 B0 F1 B1 F2 B2"]
    assert schedule(["interleave_stages"]) == ["F0 B0 F1 B1 F2 B2"] * 2


test_scenario = as_test(__file__)
