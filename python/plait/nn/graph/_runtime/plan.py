"""One compiled or loaded form of a graph."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from plait import _C
from plait._tensor import Tensor
from plait.amp import GradScaler
from plait.nn.graph._runtime import arguments
from plait.nn.graph._runtime.formulas import Numbers
from plait.nn.graph._runtime.guards import Change, Guards
from plait.nn.graph._runtime.update import Update
from plait.optim.lr_scheduler import LRScheduler


class Section(NamedTuple):
    """A run of the plan's steps that updates weights."""

    optimizers: list[int]
    norm: int | None
    """The output, counted from the end, that cancels the update unless it is finite."""


@dataclasses.dataclass(eq=False)
class Plan:
    """A graph for one signature of its inputs: its executor, and the host's share of a call."""

    executor: _C.Executor
    numbers: Numbers
    guards: Guards
    updates: list[Update]
    """One for each optimizer."""
    sections: list[Section]
    scaler: GradScaler | None
    schedulers: list[LRScheduler]
    outline: Any
    """Of its arguments."""
    varying: list[int]
    """The floats among its arguments that are run-time numbers."""
    returned: Any
    weights: list[str]
    """The names of the variables that modules hold or optimizers train."""
    constants: dict[str, Tensor]
    """The shared ones when it was made, which it may use."""
    describe: Callable[[], dict[str, Any]] | None = None
    """The rest of what a load needs to know, unless the executor's plan holds it already."""
    key: Any = None
    """That of its calls. A loaded plan has none until a call has matched it."""
    floats: dict[int, str] = dataclasses.field(default_factory=dict)
    """The other floats among its arguments, in hexadecimal: NaN would equal nothing."""

    def serve(self, call: arguments.Call) -> None:
        self.key = call.key
        self.floats = {n: x.hex() for n, x in enumerate(call.floats) if n not in self.varying}

    def other_floats(self, call: arguments.Call) -> list[int]:
        return [n for n, digits in self.floats.items() if call.floats[n].hex() != digits]

    def changes(self, of_graph: Mapping[str, Any]) -> list[Change]:
        """What is no longer as it was traced, given the graph's attributes."""
        changes = self.guards.changes(of_graph)
        if not self.executor.is_current(trains=bool(self.sections)):
            changes.append(Change("the memory, layout, hooks or requires_grad of a tensor", False))
        return changes or self.numbers.changes()

    def fill_new_state(self) -> None:
        self.numbers.progress.fill_new_state()

    def run(self, inputs: list[Tensor]) -> Any:
        self.fill_new_state()
        sections = self.sections

        def may_update(section: int, outputs: Sequence[Tensor]) -> bool:
            # Only the ranks that have a part in the update get here, so they ask no other.
            if section >= len(sections) or (place := sections[section].norm) is None:
                return True
            norm = outputs[place]
            return math.isfinite((norm.to_local() if norm.is_global else norm).item())

        outputs = self.executor.run(
            inputs, self.numbers.values(), may_update if self.scaler else None
        )
        places = sorted({each.norm for each in sections if each.norm is not None})
        overflowed = [place for place in places if not math.isfinite(outputs[place].item())]
        if self.scaler is not None and places:
            self.scaler._update(bool(overflowed))
        done = {n for each in sections if each.norm not in overflowed for n in each.optimizers}
        for number in done:
            self.numbers.progress.has_updated = True
            self.updates[number].count_step()
        for scheduler in self.schedulers:
            scheduler.step()
        return arguments.with_results(self.returned, iter(outputs))
