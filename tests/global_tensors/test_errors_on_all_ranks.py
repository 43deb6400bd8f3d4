"""What one rank gets wrong in a call of all ranks is raised on all, and the job goes on."""

import copy
import io
import statistics

import numpy as np
import pytest

import plait as flow
from checkpoint.states import B, P, S, on, shared_folder, values
from plait import checkpoint, comm, nn, safetensors
from support.on_ranks import as_test, scenario

rank = flow.env.get_rank()
is_odd = rank == 2
ALL, MESH = on([0, 1, 2, 3], B), on([[0, 1], [2, 3]], (S(0), B))
EVERYONE = ALL["placement"]


def all_raise(kind, cause, call):
    with pytest.raises(kind, match=cause):
        call()
    assert flow.ones(4, **on([0, 1, 2, 3], S(0))).sum().item() == 4


@scenario(4)
def collectives_on_local_tensors():
    x, four = flow.ones(2), [flow.ones(2) for _ in range(4)]
    some, bad = four[: 4 - is_odd], None if is_odd else x
    for call in [
        lambda: comm.scatter(x, some, src=2),
        lambda: comm.gather(x, some, dst=2),
        lambda: comm.all_gather(some, x),
        lambda: comm.all_to_all(four, some),
        lambda: comm.reduce_scatter(x, some),
        lambda: comm.all_gather_into_tensor(flow.ones(8 + is_odd), x),
        lambda: comm.reduce_scatter_tensor(x, flow.ones(8 + is_odd)),
        lambda: comm.broadcast(bad, 0),
        lambda: comm.reduce(x, 9 if is_odd else 0),
    ]:
        all_raise(AssertionError, "expected|is not|no rank", call)
    frozen = np.zeros(2, np.float32)
    frozen.flags.writeable = not is_odd
    all_raise(RuntimeError, "cannot write", lambda: comm.broadcast(flow.from_numpy(frozen), 0))
    assert x.tolist() == [1, 1]


@scenario(4)
def making_global_tensors():
    ragged, x = [[1, 2], [3] if is_odd else [3, 4]], flow.ones(2)
    all_raise(ValueError, "inhomogeneous", lambda: flow.tensor(ragged, **ALL))
    all_raise(TypeError, "dtype", lambda: flow.tensor(["a"] if is_odd else [1], **ALL))
    if rank in (1, 2):
        with pytest.raises(ValueError, match="inhomogeneous"):
            flow.tensor(ragged, **on([2, 1], B))
    all_raise(TypeError, "sbp must be", lambda: x.to_global(EVERYONE, "B" if is_odd else B))
    all_raise(TypeError, "to_global", lambda: flow.to_global(3 if is_odd else x, EVERYONE, B))


@scenario(4)
def sharding():
    model = nn.Linear(2, 2)
    for kind, cause, rules in [
        (ValueError, "matches no parameter", {"wieght": S(0)}),
        (flow.ConsistencyError, "rank 2 has weight as .*split", {"weight": S(0)}),
    ]:
        all_raise(kind, cause, lambda: flow.shard(model, EVERYONE, rules if is_odd else {}))  # noqa: B023
    assert model.weight.is_local


@scenario(4)
def saving_and_loading_one_file():
    x = flow.ones(4, **MESH)
    with shared_folder() as folder:
        path = folder / "file"
        for kind, cause, call in [
            (
                TypeError,
                "not a tensor",
                lambda: safetensors.save_file({"x": x, "y": 1 if is_odd else x}, path),
            ),
            (ValueError, "null", lambda: safetensors.save_file({"x": x}, "\0", writer=2)),
            (AssertionError, "no rank 9", lambda: flow.save(x, path, 9 if is_odd else 0)),
            (flow.ConsistencyError, "writer 2", lambda: flow.save(x, path, 2 if is_odd else 0)),
            (flow.ConsistencyError, "has nothing", lambda: flow.save([x] * (2 - is_odd), path, 0)),
        ]:
            all_raise(kind, cause, call)
        assert not path.exists()
        buffer = io.BytesIO()
        flow.save(x, path, 0)
        flow.save(x, buffer if is_odd else None, 2)
        assert not is_odd or buffer.getvalue() == path.read_bytes()
        own = folder / str(rank)
        all_raise(
            FileNotFoundError, "2", lambda: flow.load(own if is_odd else path, None, EVERYONE)
        )
        all_raise(AssertionError, "no rank 9", lambda: flow.load(path, 9 if is_odd else 0))
        flow.save(flow.full((2,), float(is_odd)), own)
        all_raise(flow.ConsistencyError, "ranks 0 and 2", lambda: flow.load(own, None, EVERYONE))
        some = {} if is_odd else {"x": flow.ones(2, **on([0, 1, 2, 3], P))}
        all_raise(
            flow.ConsistencyError, "has nothing", lambda: checkpoint.save(folder / "run", some)
        )


@scenario(4)
def replicas_that_differ_are_not_saved():
    x = flow.zeros(4, **MESH)
    x.to_local().add_(rank // 2)
    with shared_folder() as folder:
        checkpoint.save(folder / "run", {"x": x})
        x.to_local().add_(rank == 3)
        cause = "'x' differs between ranks 2 and 3"
        all_raise(
            checkpoint.CheckpointError, cause, lambda: checkpoint.save(folder / "run", {"x": x})
        )
        all_raise(flow.ConsistencyError, cause, lambda: flow.save({"x": x}, folder / "file", 0))
        all_raise(
            flow.ConsistencyError, cause, lambda: safetensors.save_file({"x": x}, folder / "file")
        )
        assert checkpoint.load(folder / "run", {"x": x})["x"].tolist() == [0, 0, 1, 1]


@scenario(4)
def a_state_dict_that_differs_between_ranks_changes_nothing():
    model = flow.shard(nn.Linear(2, 2), MESH["placement"], {"weight": MESH["sbp"]})
    optimizer = flow.optim.SGD(model.parameters(), momentum=0.5)
    before = values([model, optimizer])
    sound = {"weight": np.ones((2, 2)), "bias": flow.ones(2)}
    for kind, cause, odd in [
        (flow.ConsistencyError, "'weight' differs between ranks 2 and 3", {"weight": np.eye(2)}),
        (flow.ConsistencyError, "'bias' differs between ranks 0 and 2", {"bias": flow.zeros(2)}),
        (RuntimeError, "size mismatch for bias", {"bias": flow.ones(3)}),
    ]:
        all_raise(kind, cause, lambda: model.load_state_dict(sound | odd if is_odd else sound))  # noqa: B023
    all_raise(
        flow.ConsistencyError,
        "has nothing",
        lambda: model.load_state_dict({} if is_odd else sound, False),
    )
    saved = optimizer.state_dict() | {"state": {1: {"momentum_buffer": flow.full((2,), rank)}}}
    all_raise(flow.ConsistencyError, "momentum_buffer", lambda: optimizer.load_state_dict(saved))
    assert values([model, optimizer]) == before
    with comm.trace() as trace:
        model.load_state_dict(sound)
    assert not trace.events and model.weight.tolist() == [[1, 1]] * 2


@scenario(4)
def data_parallel_replicas_that_differ_are_neither_loaded_nor_saved():
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 2)))
    optimizer = flow.optim.SGD(model.parameters(), momentum=0.5)
    before, cause = values([model, optimizer]), "bias' differs between ranks 0 and 2"
    odd = {"weight": np.eye(2), "bias": flow.full((2,), float(is_odd))}
    all_raise(flow.ConsistencyError, cause, lambda: model[0].load_state_dict(odd))
    saved = optimizer.state_dict() | {"state": {1: {"momentum_buffer": odd["bias"]}}}
    all_raise(flow.ConsistencyError, "momentum_buffer", lambda: optimizer.load_state_dict(saved))
    plain = copy.deepcopy(model)
    if is_odd:
        plain[0].load_state_dict(odd)
    with shared_folder() as folder:
        checkpoint.save(folder, {"model": plain})
        refusal = checkpoint.CheckpointError
        all_raise(refusal, "load the model bef", lambda: checkpoint.load(folder, {"model": model}))
        assert values([model, optimizer]) == before
        model[0].bias.data.add_(is_odd)
        for each in model, model.state_dict():
            all_raise(refusal, cause, lambda: checkpoint.save(folder, {"model": each}))  # noqa: B023
        comm.broadcast(model[0].bias.data, 0)
        checkpoint.save(folder, {"model": model})
        checkpoint.load(folder, {"model": model})
    model.load_state_dict(model.state_dict())
    assert values([model, optimizer]) == before


@scenario(4)
def settings_of_an_optimizer_that_differ_are_neither_loaded_nor_saved():
    own = flow.optim.SGD(nn.Linear(2, 2).parameters(), lr=1 + is_odd)
    cause = "rank 0 has lr=1.0 in parameter group 0, where rank 2 has lr=2.0"
    for wrap in nn.parallel.DistributedDataParallel, lambda model: flow.shard(model, EVERYONE):
        model = wrap(nn.Linear(2, 2))
        optimizer = flow.optim.SGD(model.parameters(), lr=0.5)
        with shared_folder() as folder:
            checkpoint.save(folder, {"optimizer": own})
            with pytest.raises(flow.ConsistencyError, match=cause):
                checkpoint.load(folder, {"optimizer": optimizer})
            with pytest.raises(flow.ConsistencyError, match=cause):
                optimizer.load_state_dict(own.state_dict())
            assert optimizer.param_groups[0]["lr"] == 0.5
            optimizer.param_groups[0]["lr"] = 1 + is_odd
            with pytest.raises(flow.ConsistencyError, match=cause):
                checkpoint.save(folder, {"optimizer": optimizer})


@scenario(4)
def damage_in_the_region_of_one_rank_fills_none():
    target = flow.zeros(2, 1 << 18, **on([0, 2], S(0)))  # A row is one checksummed chunk.
    with shared_folder() as folder:
        path = folder / str(rank)
        flow.save({"x": flow.ones(2, 1 << 18)}, path)
        path.write_bytes(path.read_bytes()[:-1] + b"\0")
        all_raise(ValueError, "damaged", lambda: safetensors.open_file(path)["x"].load_into(target))
    assert target.sum().item() == 0


@scenario(4)
def extra_state_that_one_rank_refuses_keeps_its_type_and_is_undone_on_all():
    class Counting(nn.Linear):
        count = 0

        def get_extra_state(self):
            return self.count

        def set_extra_state(self, count):
            if count == 12:
                raise statistics.StatisticsError("not twelve")
            self.count = count

    old, new = (flow.shard(Counting(2, 2), EVERYONE) for _ in range(2))
    old.count, before = 10 + rank, values(new)
    with shared_folder() as folder:
        checkpoint.save(folder, {"model": old})
        all_raise(
            statistics.StatisticsError,
            "not twelve",
            lambda: checkpoint.load(folder, {"model": new}),
        )
    all_raise(
        statistics.StatisticsError, "not twelve", lambda: new.load_state_dict(old.state_dict())
    )
    assert values(new) == before


@scenario(4)
def an_object_that_one_rank_refuses_comes_before_a_load_of_all_ranks():
    class Picky:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            assert not is_odd, "not here"

    class Own(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict(state)

    old, new = (flow.shard(Own(2, 2), EVERYONE) for _ in range(2))
    before = values(new)
    with shared_folder() as folder:
        checkpoint.save(folder, {"picky": Picky(), "model": old})
        for state in ({"picky": Picky(), "model": new}, {"model": new, "picky": Picky()}):
            all_raise(AssertionError, "not here", lambda: checkpoint.load(folder, state))  # noqa: B023
            assert values(new) == before


test_scenario = as_test(__file__)
