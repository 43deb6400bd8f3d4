"""A graph is saved and loaded as its parts, so that its plans go on with the tensors they have."""

from __future__ import annotations

from typing import Any

from plait.amp import GradScaler
from plait.nn import Graph

TRAINING = "System-Train"


def parts_of(graph: Graph) -> dict[str, Any]:
    """Its modules by name and, if it trains, all that trains them."""
    parts = graph._parts
    found: dict[str, Any] = dict(parts.modules)
    for path, tensor in parts.loose.items():
        top, _, name = path.partition(".")
        if top in parts.modules and found[top] is parts.modules[top]:
            found[top] = parts.modules[top]._load_targets()
        found.setdefault(top, {})[name] = tensor
    if not graph.training:
        return found
    # A plan that has not run has yet to give its new state any values.
    for plan in graph._plans.values():
        plan.fill_new_state()
    training: dict[str, Any] = {"calls": parts.calls.count}
    for kind, members in ("optimizer", parts.optimizers), ("scheduler", parts.schedulers):
        training |= {f"{kind}_{number}": each for number, each in enumerate(members)}
    if isinstance(parts.scaler, GradScaler):
        training["scaler"] = parts.scaler
    return found | {TRAINING: training}


def go_on_from(graph: Graph, calls: int) -> None:
    """The last step of a load. No plan may take the loaded state for new."""
    graph._parts.calls.count = calls
    for plan in graph._plans.values():
        plan.scalars.progress.has_updated = True
