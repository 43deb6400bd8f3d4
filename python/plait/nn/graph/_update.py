"""Traces an optimizer's step once, with its settings and counts as run-time numbers."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections import defaultdict
from typing import Any

from plait._tensor import Tensor
from plait.nn.graph._formulas import Formula, Numbers, Reader
from plait.nn.graph._tracer import Tracer
from plait.nn.graph._varying import Varying
from plait.optim.optimizer import Optimizer, State

# OneFlow's names for the state tensors, which are those of a graph's state dict.
STATE_NAMES = {
    "momentum_buffer": "momentum",
    "exp_avg": "m",
    "exp_avg_sq": "v",
    "max_exp_avg_sq": "max_v",
    "square_avg": "mean_square",
    "grad_avg": "mean_gradient",
}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _stand_in(numbers: Numbers, formula: Formula, value: Any) -> Any:
    if _is_number(value):
        return Varying(numbers, formula)
    if isinstance(value, tuple | list) and all(map(_is_number, value)):
        return tuple(Varying(numbers, ("getitem", formula, i)) for i in range(len(value)))
    if isinstance(value, Tensor):
        read = numbers.reader(formula)
        numbers.watch(lambda: id(read()))
        return value
    return numbers.assume(formula)


class _TracedState(dict[str, Any]):
    """Stands for one parameter's state. A count that is not there yet starts from its default."""

    def __init__(self, numbers: Numbers, place: tuple[int, int], real: State) -> None:
        super().__init__()
        self._numbers, self._place = numbers, place
        for name, value in real.items():
            self[name] = _stand_in(numbers, ("state", *place, name, None), value)

    def get(self, name: str, default: Any = None, /) -> Any:
        if name in self or not _is_number(default):
            return super().get(name, default)
        return Varying(self._numbers, ("state", *self._place, name, default))


@dataclasses.dataclass
class Update:
    """The host's share of an optimizer's step: it keeps the optimizer's state dict up to date.

    A parameter goes by its place among the optimizer's.
    """

    optimizer: Optimizer
    numbers: Numbers
    tensors: list[tuple[int, str, str]]
    """Each parameter's state tensors, by the optimizer's name for it and by the plan's."""
    counts: list[tuple[int, str, Formula]]
    _readers: list[tuple[Tensor, str, Reader]] = dataclasses.field(default_factory=list)

    def adopt_state(self, variables: dict[str, Tensor]) -> None:
        """Gives the optimizer the tensors that the plan made, once that is ready to run."""
        optimizer, parameters = self.optimizer, self.optimizer._parameters()
        owners = [parameters[index] for index, _, _ in self.tensors]
        names = [name for _, name, _ in self.tensors]
        tensors = [variables[label] for _, _, label in self.tensors]
        for parameter, name, tensor in zip(owners, names, tensors, strict=True):
            optimizer.state[parameter][name] = tensor

        def are_still_held() -> bool:
            """It runs for each call and each shared compile, so it leaves its loops to C."""
            states = map(optimizer.state.get, owners, itertools.repeat({}))
            return all(map(operator.is_, map(dict.get, states, names), tensors))

        self.numbers.watch(lambda: [len(group["params"]) for group in optimizer.param_groups])
        self.numbers.watch(are_still_held)

    def count_step(self) -> None:
        if self.counts and not self._readers:
            parameters, reader = self.optimizer._parameters(), self.numbers.reader
            self._readers = [(parameters[i], name, reader(each)) for i, name, each in self.counts]
        values = [read() for _, _, read in self._readers]
        for (parameter, name, _), value in zip(self._readers, values, strict=True):
            self.optimizer.state[parameter][name] = value


def _twin(optimizer: Optimizer, number: int, numbers: Numbers) -> Optimizer:
    """The formulas read the real groups and state, so their stand-ins go to a copy."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer))
    twin.state = defaultdict(dict)
    for index, parameter in enumerate(optimizer._parameters()):
        real = optimizer.state.get(parameter, {})
        twin.state[parameter] = _TracedState(numbers, (number, index), real)
    twin.param_groups = [
        {
            name: value
            if name in ("params", "param_names")
            else _stand_in(numbers, ("setting", number, index, name), value)
            for name, value in group.items()
        }
        for index, group in enumerate(optimizer.param_groups)
    ]
    return twin


def trace_update(
    tracer: Tracer,
    optimizer: Optimizer,
    number: int,
    names: dict[int, str],
    variables: dict[str, Tensor],
) -> Update:
    """Traces a step of the optimizer of that `number`, and adds its state to `variables`."""
    twin = _twin(optimizer, number, tracer.numbers)
    twin.clip_grad()
    twin.step()
    update = Update(optimizer, tracer.numbers, [], [])
    for index, parameter in enumerate(optimizer._parameters()):
        for name, value in twin.state[parameter].items():
            if isinstance(value, Tensor):
                label = f"{names[id(parameter)]}-{STATE_NAMES.get(name, name)}"
                if label in variables:  # Two optimizers have this parameter.
                    label += f"-{number}"
                if not tracer.capture.name_variable(value, label):
                    raise RuntimeError(_unsupported(optimizer, name))
                variables[label] = value
                update.tensors.append((index, name, label))
            elif type(value) is Varying:
                update.counts.append((index, name, value.formula))
            elif name not in optimizer.state.get(parameter, {}):
                raise RuntimeError(_unsupported(optimizer, name))
    return update


def _unsupported(optimizer: Optimizer, name: str) -> str:
    return (
        f"{type(optimizer).__name__} makes its state {name!r} in its first step, which a graph "
        "cannot repeat; make it beforehand, or take one eager step first"
    )
