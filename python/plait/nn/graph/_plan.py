"""One compiled or loaded form of a graph."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from plait import _C
from plait._tensor import Tensor
from plait.amp import GradScaler
from plait.nn.graph import _arguments
from plait.nn.graph._formulas import Numbers
from plait.nn.graph._members import Members
from plait.nn.graph._update import Update


@dataclasses.dataclass(eq=False)
class Plan:
    """A graph for one signature of its inputs: its executor, and the host's share of a call."""

    executor: _C.Executor
    numbers: Numbers
    updates: list[Update]
    scaler: GradScaler | None
    members: list[Members]
    outline: Any
    """Of its arguments."""
    returned: Any
    weights: list[str]
    """The names of the variables that modules hold or optimizers train."""
    constants: dict[str, Tensor]
    """Its family's when it was made, which it may use."""
    describe: Callable[[], dict[str, Any]] | None = None
    """The rest of what a load needs to know, unless the executor's plan holds it already."""

    def is_current(self) -> bool:
        """Whether the variables, the modules and the optimizers are still as they were traced."""
        return (
            self.executor.is_current()
            and all(map(Members.are_unchanged, self.members))
            and self.numbers.still_hold()
        )

    def fill_new_state(self) -> None:
        unfilled = self.numbers.progress.unfilled
        while unfilled:
            _C.fill_(*unfilled.pop())

    def run(self, inputs: list[Tensor]) -> Any:
        self.fill_new_state()
        overflowed = False

        def gradients_are_finite(outputs: Sequence[Tensor]) -> bool:
            nonlocal overflowed
            overflowed = not math.isfinite(outputs[-1].item())
            return not overflowed

        gate = gradients_are_finite if self.scaler else None
        outputs = self.executor.run(inputs, self.numbers.values(), gate)
        if self.scaler is not None:
            self.scaler._update(overflowed)
        if not overflowed:
            self.numbers.progress.has_updated = True
            for update in self.updates:
                update.count_step()
        return _arguments.with_leaves(self.returned, iter(outputs), _arguments.Result)
