"""What one rank has to save: the structure of its state, and the bytes of its regions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait import _C
from plait._io import json_tree
from plait._io.loading import is_held_here
from plait._io.replicas import LocalReplicas
from plait._ops.layouts import PARTIAL_SUM, summed_sbps
from plait._tensor import Tensor
from plait.nn import Graph, Module
from plait.nn.graph._io.state_dict import graph_members
from plait.nn.modules._state_dict import ExtraState
from plait.nn.parallel.distributed import _sharing_buffers
from plait.optim import Optimizer
from plait.optim._state_dict import shared_settings
from plait.safetensors._checksums import Counts, checksums_of
from plait.safetensors._format import CODES
from plait.safetensors._write import bytes_of

# Fields of an "object" node. An optimizer's lists the stored names of its parameters, and a
# module's says that any extra state has been saved.
PARAMETERS, WITH_EXTRA_STATE = "parameters", "with_extra_state"


class Holding(NamedTuple):
    """A rank's part of a tensor. With no checksums, it holds nothing of it."""

    is_global: bool
    dtype: str
    shape: Counts
    offset: Counts
    size: Counts
    checksums: str
    is_local_replica: bool


def is_stateful(value: object) -> bool:
    """Whether it saves and loads itself as modules, optimizers and schedulers do."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_plain(value: object, base: type[Module | Graph | Optimizer]) -> bool:
    """Whether it is a `base` that saves and loads as that does, so its tensors can be filled."""
    kind = type(value)
    return (
        issubclass(kind, base)
        and kind.state_dict is base.state_dict
        and kind.load_state_dict is base.load_state_dict
    )


def check_state(op: str, state: object) -> None:
    """Catches the likely slip of passing the model itself."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f'{op}: the state must be a dict, such as {{"model": model}}, '
            f"not a {type(state).__name__}"
        )


def generator_node(generator: _C.Generator) -> json_tree.Node:
    """The seed and the count of its local draws, then of its global ones."""
    return {"kind": "generator", "state": list(generator._state())}


def flatten(state: Mapping[str, Any]) -> tuple[json_tree.Node, dict[str, Tensor], list[str]]:
    """The structure, its tensors by name, each once, and the settings that all ranks must share."""
    check_state("checkpoint.save", state)
    tensors: dict[str, Tensor] = {}
    names: dict[int, str] = {}
    optimizers: list[tuple[json_tree.Node, Optimizer]] = []

    def special(value: Any, path: json_tree.Path) -> json_tree.Node | None:
        if isinstance(value, Tensor):
            if id(value) not in names:
                names[id(value)] = json_tree.unused_name(json_tree.dotted(path), tensors)
                tensors[names[id(value)]] = value
            return {"kind": "tensor", "name": names[id(value)]}
        if isinstance(value, _C.Generator):
            return generator_node(value)
        if isinstance(value, ExtraState):
            return {
                "kind": "object",
                "items": [json_tree.encode(value.module.get_extra_state(), special, path)],
            }
        if not is_stateful(value):
            return None
        if is_plain(value, Graph):
            own = graph_members(value)
        elif is_plain(value, Module):
            own = value.state_dict(keep_vars=True)
        else:
            own = value.state_dict()
        node = {"kind": "object", "items": [json_tree.encode(own, special, path)]}
        if isinstance(value, Optimizer):
            optimizers.append((node, value))
        return node | {WITH_EXTRA_STATE: True} if isinstance(value, Module) else node

    structure = json_tree.encode(state, special)
    # The model may come after its optimizer.
    for node, optimizer in optimizers:
        node[PARAMETERS] = [names.get(id(each)) for each in optimizer._parameters()]
    settings = [x for _, each in optimizers for x in shared_settings(each, each.param_groups)]
    return structure, tensors, settings


def partial_sums_in(tensors: dict[str, Tensor]) -> list[str]:
    """A phrase for each tensor that `summed` has to move, on which the ranks must agree."""
    return [
        f"{name!r}, {each.dtype} {tuple(each.shape)} as {each.sbp} on {each.placement}"
        for name, each in tensors.items()
        if each.is_global and PARTIAL_SUM in each.sbp
    ]


def summed(tensor: Tensor) -> Tensor:
    """The tensor without partial sums. Every rank must call it."""
    if tensor.is_local or PARTIAL_SUM not in tensor.sbp:
        return tensor
    return _C.global_to_global(tensor.detach(), None, summed_sbps(tensor), None, False)


def region_bytes(tensor: Tensor, copy: bool = False) -> NDArray[np.uint8]:
    """This rank's region in row-major order. Without `copy` it may be the tensor's own memory."""
    if not is_held_here(tensor):
        return np.empty(0, np.uint8)
    local = _C.to_local(tensor.detach(), False) if tensor.is_global else tensor.detach()
    if copy and not local.is_cuda:
        # The allocator keeps this memory for the next save, where NumPy would map new pages.
        source, local = local, _C.empty(local.shape, local.dtype)
        _C.copy_(local, source)
    return bytes_of(local, _C.rank())


def holdings_of(tensors: dict[str, Tensor]) -> dict[str, Holding]:
    """All but the buffers that this rank is about to replace by those of rank 0."""
    replaced = {id(each) for module in _sharing_buffers for each in module.buffers() if _C.rank()}
    kept = {name: each for name, each in tensors.items() if id(each) not in replaced}
    local_replicas = LocalReplicas()
    return {name: _holding_of(each, each in local_replicas) for name, each in kept.items()}


def _holding_of(tensor: Tensor, is_local_replica: bool) -> Holding:
    """Describes this rank's region, which it reads once for the checksums."""
    offset, size = _C.region_of(tensor)
    checksums = checksums_of(region_bytes(tensor))
    code, shape = CODES[tensor.dtype], tuple(tensor.shape)
    return Holding(tensor.is_global, code, shape, offset, size, checksums, is_local_replica)
