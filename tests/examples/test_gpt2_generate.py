"""examples/gpt2/generate.py, against the sampler that keeps no cache."""

import shutil

from examples.gpt2_jobs import FINETUNE, TINY, sample_of, tiny_flags

GENERATE = FINETUNE.with_name("generate.py")


def test_saved_plans_give_the_sample_of_the_whole_model(launch, tmp_path):
    shutil.copytree(TINY, tmp_path / "model")
    launch(
        GENERATE, 1, "--plans", "plans", "--model", "model", "--lengths", 2, 8, "--sample-length", 1
    )
    shutil.rmtree(tmp_path / "model")
    # A prompt that is padded, and one that is too long for any plan.
    for prompt in ("The rope", "The rope was laid"):
        flags = ("--prompt", prompt, "--sample-length", 7, "--top-k", 1)
        expected = sample_of(launch(FINETUNE, 1, *tiny_flags(steps=0), *flags))
        assert launch(GENERATE, 1, "--plans", "plans", *flags).stdout.strip() == expected.strip()

    job = launch(GENERATE, 1, "--plans", "plans", "--sample-length", 9999, check=False)
    assert job.returncode == 1 and "positions" in job.stderr
    file = tmp_path / "plans" / "plans.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    job = launch(GENERATE, 1, "--plans", "plans", check=False)
    assert job.returncode == 1 and "--model compiles it again" in job.stderr
    assert "Traceback" not in job.stderr
