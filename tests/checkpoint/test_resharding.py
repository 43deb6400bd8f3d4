"""Loading in another job, of another size; and the files of format version 1."""

import numpy as np
import pytest

import plait as flow
from checkpoint.states import PLAIN, V1, values
from plait import checkpoint

C1 = """
    import sys
    import plait as flow
    from checkpoint.states import S, on, train, training, values

    layouts = {4: on([[0, 1], [2, 3]], (S(0), S(0))), 3: on([0, 1, 2], S(1)), 1: on([0], S(0))}
    ranks = flow.env.get_world_size()
    state = training(seed=ranks, layout=layouts[ranks])
    if ranks == 4:
        train(state, 3)
        flow.checkpoint.save("saved", state)
    else:
        flow.checkpoint.load("saved", state)
    resumed = repr(values(state))
    train(state, 2)
    flow.save([resumed, state["model"].weight], f"on-{ranks}", global_dst_rank=0)
"""


def test_c1_empty_shards_and_adam_state_load_on_3_ranks_and_on_1(launch, tmp_path):
    launch(C1, 4)
    saved, trained = flow.load(tmp_path / "on-4")
    for ranks in (3, 1):
        launch(C1, ranks)
        resumed, weight = flow.load(tmp_path / f"on-{ranks}")
        assert resumed == saved
        np.testing.assert_allclose(weight.numpy(), trained.numpy(), atol=1e-6)


def test_a_data_parallel_model_with_batch_norm_resumes_on_fewer_ranks(launch, tmp_path):
    script = """
        import plait as flow
        from plait import nn

        model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(3, momentum=0.5))
        model(flow.full((4, 3), 2.0 + flow.env.get_rank()))
        own = nn.BatchNorm1d(3)
        own(flow.full((4, 3), 2.0 + flow.env.get_rank()))
        flow.checkpoint.save("saved", {"model": model, "own": own})
    """
    launch(script, 2)
    model = flow.checkpoint.load(tmp_path / "saved", {"model": flow.nn.BatchNorm1d(3)})["model"]
    assert model.running_mean.tolist() == [1, 1, 1]
    with pytest.raises(flow.checkpoint.CheckpointError, match="differed between the 2 ranks"):
        flow.checkpoint.load(tmp_path / "saved", {"own": flow.nn.BatchNorm1d(3)})


# The files in data/v1 are never made again: every later plait has to read them as they are.


def test_a_file_of_version_1_loads():
    tensors = [flow.arange(6.0).reshape(2, 3), flow.tensor([1.5, -2], dtype=flow.bfloat16)]
    expected = {"tensors": tensors, "array": np.arange(3, dtype=np.uint32), "plain": PLAIN}
    assert values(flow.load(V1 / "nest.safetensors")) == values(expected)


def test_a_checkpoint_of_version_1_loads():
    """Saved on 2x2 ranks, with the weight as (S(0), S(1)), after one step with a gradient of 1."""
    model = flow.nn.Linear(3, 2, bias=False)
    optimizer = flow.optim.SGD(model.parameters(), lr=9)
    scheduler = flow.optim.lr_scheduler.StepLR(optimizer, 9)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    checkpoint.load(V1 / "checkpoint", state)
    assert model.weight.tolist() == [[-0.5, 0.5, 1.5], [2.5, 3.5, 4.5]]
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[1] * 3] * 2
    assert (optimizer.param_groups[0]["lr"], scheduler.last_epoch) == (0.25, 1)
    assert flow.initial_seed() == 7
    assert values(state["plain"]) == values(PLAIN)
    with pytest.raises(checkpoint.CheckpointError, match="'own' differed between the 4 ranks"):
        checkpoint.load(V1 / "checkpoint", {"own": flow.zeros(1)})
