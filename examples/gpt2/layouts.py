"""All that differs between the kinds of parallelism: where the batch and the parameters lie."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from model import GPT2, Config
from numpy.typing import ArrayLike

import plait as flow
from plait.sbp import broadcast, sbp, split
from plait.utils.global_view import global_mode

MODES = ("dp", "tp", "zero", "dp+tp")

# Each pair of maps splits its inner axis, the heads or the hidden units, and so needs one sum.
TENSOR_PARALLEL = {
    "wte.weight": split(0),  # [vocabulary, width]
    "*.c_attn.weight": split(2),  # [width, 3, heads, head size]
    "*.c_attn.bias": split(1),  # [3, heads, head size]
    "*.c_fc.weight": split(1),  # [width, hidden]
    "*.c_fc.bias": split(0),  # [hidden]
    "*.c_proj.weight": split(0),  # [heads, head size, width] and [hidden, width]
}


@dataclass(frozen=True)
class Layout:
    placement: flow.placement
    batch: tuple[sbp, ...]
    rules: dict[str, tuple[sbp, ...]]

    @property
    def everywhere(self) -> tuple[sbp, ...]:
        return (broadcast,) * len(self.batch)

    def build(self, config: Config) -> GPT2:
        """A model in this layout, whose weights have yet to be filled."""
        # Were they local, `shard` would send the first rank's unfilled weights to the others.
        with global_mode(True, self.placement, self.everywhere):
            model = GPT2(config)
        flow.shard(model, self.placement, self.rules)
        return model

    def batch_of(self, tokens: ArrayLike) -> flow.Tensor:
        return flow.tensor(tokens, placement=self.placement, sbp=self.batch)

    def copies_of(self, tokens: ArrayLike) -> flow.Tensor:
        return flow.tensor(tokens, placement=self.placement, sbp=self.everywhere)


def choose(mode: str, tp_size: int = 2) -> Layout:
    """A layout on all ranks. Under dp+tp, each group of `tp_size` ranks shares one model."""
    ranks = np.arange(flow.env.get_world_size())
    line = flow.placement("cpu", ranks)
    if mode == "dp":
        return Layout(line, (split(0),), {})
    if mode == "zero":
        return Layout(line, (split(0),), {"*": (split(0),)})
    if mode == "tp":
        return Layout(line, (broadcast,), {name: (s,) for name, s in TENSOR_PARALLEL.items()})
    mesh = flow.placement("cpu", ranks.reshape(-1, tp_size))
    rules: dict[str, tuple[sbp, ...]] = {
        name: (broadcast, s) for name, s in TENSOR_PARALLEL.items()
    }
    return Layout(mesh, (split(0), broadcast), rules)
