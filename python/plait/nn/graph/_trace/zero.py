"""ZeRO: splits a graph's parameters, and gathers them for its `build`."""

from __future__ import annotations

from plait import _C
from plait._tensor import Tensor
from plait.autograd import no_grad
from plait.nn.graph._components import Components
from plait.sbp import broadcast


@no_grad()
def split_parameters(parts: Components) -> None:
    """One that shares its memory stays whole, since new memory would part it from the others."""
    large = [
        parameter
        for parameter in parts.trained()
        if parameter.is_global and parameter.ndim > 0 and broadcast in parameter.sbp
        if parameter.numel() >= parts.config.zero_min_size and id(parameter) not in parts.unsplit
    ]
    if not large:
        return
    held = [*parts.named_tensors().values(), *parts.tree().attributes().values()]
    for parameter, is_shared in zip(large, _C.share_memory(large, held), strict=True):
        if not is_shared:
            sizes = parameter.placement.ranks.shape
            axes = [axis for axis, sbp in enumerate(parameter.sbp) if sbp == broadcast]
            parts.split_for_zero(parameter, next((i for i in axes if sizes[i] > 1), axes[0]))


class Gathered:
    """Below stage 3, the model sees its parameters as they were, gathered once a call."""

    def __init__(self, parts: Components) -> None:
        gathers = parts.config.zero_stage < 3 and parts.unsplit
        self._parameters = [p for p in parts.trained() if gathers and id(p) in parts.unsplit]
        self._shards = [p.detach() for p in self._parameters]
        self._wholes = [p.detach().to_global(sbp=parts.unsplit[id(p)]) for p in self._parameters]
        self._versions: list[int] = []

    def enter(self) -> None:
        for parameter, whole in zip(self._parameters, self._wholes, strict=True):
            parameter._set_data(whole)
        self._versions = [parameter._version for parameter in self._parameters]

    def leave(self) -> None:
        rows: list[tuple[Tensor, Tensor, int]]
        rows = list(zip(self._parameters, self._shards, self._versions, strict=False))
        self._versions = []
        for parameter, shard, version in rows:
            if parameter._version != version:
                shard.copy_(parameter)
            parameter._set_data(shard)
