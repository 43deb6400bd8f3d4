"""examples/gpt2 with --graph, on a tiny model, against what record.py got from PyTorch."""

import pytest

from examples.gpt2_jobs import FINETUNE, RECORDED, eval_losses_of, losses_of, sample_of, tiny_flags

EXPECTED = RECORDED["finetune"]["losses"]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (3, {"parallel": "dp", "micro_batches": 2}),
        (2, {"parallel": "zero"}),
        (4, {"parallel": "dp+tp"}),
        (2, {"parallel": "pp"}),
        (4, {"parallel": "pp", "micro_batches": 2}),  # One stage has no block.
    ],
)
def test_a_graph_gives_the_losses_of_pytorch(launch, ranks, flags):
    job = launch(FINETUNE, ranks, "--graph", *tiny_flags(**flags))
    assert losses_of(job) == pytest.approx(EXPECTED, rel=1e-5)


def test_an_evaluation_drops_nothing_and_changes_no_training(launch):
    flags = tiny_flags(dropout=0.2, steps=4)
    plain, eager = launch(FINETUNE, 1, *flags), launch(FINETUNE, 1, *flags, "--eval-every=2")
    graph = launch(FINETUNE, 2, *flags, "--eval-every=2", "--graph")
    assert losses_of(graph) == pytest.approx(losses_of(plain), rel=1e-5)
    assert len(eval_losses_of(eager)) == 2
    assert eval_losses_of(graph) == pytest.approx(eval_losses_of(eager), rel=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mixed_precision_in_uneven_micro_batches(launch, dtype):
    flags = tiny_flags(dtype=dtype, steps=3)
    losses = losses_of(launch(FINETUNE, 2, *flags, "--graph", "--micro-batches=3"))
    assert losses == pytest.approx(losses_of(launch(FINETUNE, 1, *flags)), rel=5e-3)
    assert losses[0] == pytest.approx(EXPECTED[0], rel=1e-2) and losses[0] != EXPECTED[0]


def test_dropout_and_the_sample_are_those_of_an_eager_run(launch):
    flags = tiny_flags(dropout=0.2, seed=7, sample_length=30)
    eager = launch(FINETUNE, 1, *flags)
    graph = launch(FINETUNE, 2, *flags, "--graph", "--parallel", "tp")
    assert losses_of(graph) == pytest.approx(losses_of(eager), rel=1e-5)
    assert sample_of(graph) == sample_of(eager)


def test_a_pipeline_and_an_eager_run_resume_from_each_other(launch):
    pipeline = (2, "--graph", "--parallel", "pp")
    losses = []
    for steps, how in ((3, pipeline), (6, (1,)), (10, pipeline)):
        losses += losses_of(launch(FINETUNE, *how, *tiny_flags(steps=steps, checkpoint="saved")))
    assert losses == pytest.approx(EXPECTED, rel=1e-5)
