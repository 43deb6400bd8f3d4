"""All that differs between the kinds of parallelism: where the batch and the parameters lie."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

import numpy as np
from model import GPT2, Config
from numpy.typing import ArrayLike

import plait as flow
from plait import Tensor, nn
from plait.nn import functional as F
from plait.sbp import broadcast, sbp, split
from plait.utils.global_view import global_mode

MODES = ("dp", "tp", "zero", "dp+tp", "pp")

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

    def micro_batches(self, batch: int) -> int:
        """How many parts a graph cuts a batch into, unless the user says."""
        return 1

    def batch_of(self, tokens: ArrayLike) -> Tensor:
        return flow.tensor(tokens, placement=self.placement, sbp=self.batch)

    def copies_of(self, tokens: ArrayLike) -> Tensor:
        return flow.tensor(tokens, placement=self.placement, sbp=self.everywhere)


class WithDistantHead(GPT2):
    def logits(self, features: Tensor) -> Tensor:
        # The table lives on the first stage, and its gradient from here goes back there.
        return F.linear(features, self.wte.weight.to_global(features.placement))


def _fetch_last_argument(
    stage: flow.placement, _module: nn.Module, arguments: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    return (*arguments[:-1], arguments[-1].to_global(stage))


@dataclass(frozen=True)
class Pipeline(Layout):
    """A run of blocks for each stage. The batch comes in at `placement`, which is the first."""

    stages: tuple[flow.placement, ...]

    def build(self, config: Config) -> GPT2:
        with global_mode(True, flow.placement.all(self.placement.type), self.everywhere):
            model = WithDistantHead(config)
        return self.lay_out(model)

    def lay_out(self, model: WithDistantHead) -> GPT2:
        """Moves each module to its stage, where `rules` may split its parameters."""
        for name, stage in self.stage_of_modules(model.config).items():
            module = model.get_submodule(name)
            own = {
                key: sbps
                for key, _ in module.named_parameters()
                for pattern, sbps in self.rules.items()
                if fnmatchcase(f"{name}.{key}", pattern)
            }
            flow.shard(module, self.stages[stage], own)
            module.register_forward_pre_hook(partial(_fetch_last_argument, self.stages[stage]))
        model.register_forward_pre_hook(partial(_fetch_last_argument, self.stages[-1]))  # targets
        return model

    def micro_batches(self, batch: int) -> int:
        """Enough to keep the stages busy, if the batch divides."""
        return max(count for count in range(1, 2 * len(self.stages) + 1) if batch % count == 0)

    def stage_of_modules(self, config: Config) -> dict[str, int]:
        """If the blocks do not divide evenly, the last stage, which has the head, gets fewer."""
        count = len(self.stages)
        blocks = {f"h.{i}": i * count // config.layers for i in range(config.layers)}
        return {"wte": 0, "wpe": 0, **blocks, "ln_f": count - 1}


def choose(mode: str, tp_size: int = 2, device: str = "cpu") -> Layout:
    """A layout on all ranks. Under dp+tp, each group of `tp_size` ranks shares one model."""
    ranks = np.arange(flow.env.get_world_size())
    line = flow.placement(device, ranks)
    if mode == "dp":
        return Layout(line, (split(0),), {})
    if mode == "zero":
        return Layout(line, (split(0),), {"*": (split(0),)})
    if mode == "tp":
        return Layout(line, (broadcast,), {name: (s,) for name, s in TENSOR_PARALLEL.items()})
    if mode == "pp":
        stages = tuple(flow.placement(device, [rank]) for rank in ranks)
        return Pipeline(stages[0], (broadcast,), {}, stages)
    mesh = flow.placement(device, ranks.reshape(-1, tp_size))
    rules: dict[str, tuple[sbp, ...]] = {
        name: (broadcast, s) for name, s in TENSOR_PARALLEL.items()
    }
    return Layout(mesh, (split(0), broadcast), rules)
