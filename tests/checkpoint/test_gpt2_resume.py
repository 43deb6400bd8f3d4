"""The GPT-2 example's --checkpoint."""

import pytest

from examples.gpt2_jobs import FINETUNE, losses_of, tiny_flags


def test_saved_as_dp_tp_on_4_ranks_it_resumes_as_zero_on_3_and_then_on_1(launch):
    unbroken = losses_of(launch(FINETUNE, 1, *tiny_flags(steps=9, dropout=0.1)))
    losses = []
    for ranks, parallel, steps in [(4, "dp+tp", 3), (3, "zero", 6), (1, "dp", 9)]:
        flags = tiny_flags(steps=steps, dropout=0.1, parallel=parallel, checkpoint_every=2)
        losses += losses_of(launch(FINETUNE, ranks, *flags, "--checkpoint", "saved"))
    assert len(losses) == 9
    assert losses == pytest.approx(unbroken, abs=1e-4)


def test_a_folder_of_other_files_is_refused_before_any_training(launch, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    job = launch(FINETUNE, 2, *tiny_flags(checkpoint="."), check=False)
    assert job.returncode == 1 and not losses_of(job)
    assert job.stderr.count("Not a checkpoint") == 1 and "Traceback" not in job.stderr
