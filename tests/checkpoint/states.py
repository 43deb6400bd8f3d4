"""What the tests of checkpoints share."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

import plait as flow
from plait._job import collectives
from plait.checkpoint._index import INDEX_NAME

V1 = Path(__file__).with_name("data") / "v1"
S, B, P = flow.sbp.split, flow.sbp.broadcast, flow.sbp.partial_sum

PLAIN = {
    "numbers": [0, -3, 2**70, 1.0, 0.1, float("inf"), True, 1 - 2j],
    "text": "naïve \udc80 名前",
    "bytes": b"\0\xff",
    "nothing": None,
    (1, "key"): ((), [], {}),
}


def on(ranks, sbp):
    return {"placement": flow.placement("cpu", ranks), "sbp": sbp}


@contextlib.contextmanager
def shared_folder():
    """A new folder with the same name on every rank."""
    is_first = flow.env.get_rank() == 0
    folder = Path(collectives.broadcast(tempfile.mkdtemp() if is_first else None))
    yield folder
    flow.comm.barrier()
    if is_first:
        shutil.rmtree(folder)


def training(seed=0, layout=None):
    """A linear map of 6 inputs and 2 outputs, with what trains it."""
    flow.manual_seed(seed)
    model = flow.nn.Linear(6, 2)
    if layout:
        flow.shard(model, layout["placement"], {"weight": layout["sbp"]})
    optimizer = flow.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = flow.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def backward(state):
    weight = state["model"].weight
    where = {}
    if weight.is_global:
        where = {"placement": weight.placement, "sbp": [B] * len(weight.sbp)}
    state["model"](flow.randn(5, 6, **where)).square().mean().backward()


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        backward(state)
        state["optimizer"].step()
        state["scheduler"].step()


def values(nest):
    """All that it holds, in a form that `==` compares exactly."""
    if hasattr(nest, "state_dict"):
        return values(nest.state_dict())
    if isinstance(nest, flow.Tensor):
        return nest.dtype, nest.tolist()
    if isinstance(nest, np.ndarray):
        return nest.dtype, nest.tolist()
    if isinstance(nest, dict):
        return {key: values(each) for key, each in nest.items()}
    if isinstance(nest, list | tuple):
        return type(nest), [values(each) for each in nest]
    return type(nest), nest


def shards_in(folder):
    """Their paths, after a check that there is nothing else but the index."""
    shards = sorted(Path(folder).glob("shard-*.safetensors"))
    assert sorted(os.listdir(folder)) == [INDEX_NAME, *(each.name for each in shards)]
    return shards


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)
