"""Traces an optimizer's step once, with its settings and counts as run-time numbers."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from plait import _C
from plait._tensor import Tensor
from plait.nn.graph._runtime.formulas import Formula, Numbers, Reader
from plait.nn.graph._runtime.guards import MISSING, is_constant, is_same
from plait.nn.graph._runtime.varying import Varying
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


_NO_SETTINGS = frozenset({"params", "param_names", "initial_lr"})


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


class Entries(NamedTuple):
    """Some entries of an optimizer's state, in columns."""

    owners: list[int]
    """The places of their parameters among the optimizer's."""
    names: list[str]
    values: list[Any]

    def add(self, owner: int, name: str, value: Any) -> None:
        self.owners.append(owner)
        self.names.append(name)
        self.values.append(value)

    def mapped(self, change: Callable[[Any], Any]) -> Entries:
        return Entries(self.owners, self.names, list(map(change, self.values)))

    def parameters_in(self, optimizer: Optimizer) -> list[Tensor]:
        return list(map(optimizer._parameters().__getitem__, self.owners))


def held_state(optimizer: Optimizer, owners: list[Tensor], names: list[str]) -> Iterator[Any]:
    """None for an entry that it lacks. This runs for each call, so it leaves its loops to C."""
    return map(dict.get, map(optimizer.state.get, owners, itertools.repeat({})), names)


@dataclasses.dataclass
class Update:
    """The host's share of an optimizer's step: it keeps the optimizer's state dict up to date."""

    optimizer: Optimizer
    numbers: Numbers
    tensors: Entries
    """With the names of the plan's variables."""
    counts: Entries
    """With the formulas of their next values."""
    _readers: list[tuple[Tensor, str, Reader]] = dataclasses.field(default_factory=list)

    def adopt_state(self, tensors: list[Tensor]) -> None:
        """Gives the optimizer the plan's tensor for each entry, once that is ready to run."""
        optimizer, names = self.optimizer, self.tensors.names
        owners = self.tensors.parameters_in(optimizer)
        for parameter, name, tensor in zip(owners, names, tensors, strict=True):
            optimizer.state[parameter][name] = tensor

        def are_still_held() -> bool:
            return all(map(operator.is_, held_state(optimizer, owners, names), tensors))

        self.numbers.watch(lambda: [len(group["params"]) for group in optimizer.param_groups])
        self.numbers.expect(are_still_held, True)

    def count_step(self) -> None:
        counts = self.counts
        if counts.names and not self._readers:
            owners = counts.parameters_in(self.optimizer)
            readers = map(self.numbers.reader, counts.values)
            self._readers = list(zip(owners, counts.names, readers, strict=True))
        values = [read() for _, _, read in self._readers]
        for (parameter, name, _), value in zip(self._readers, values, strict=True):
            self.optimizer.state[parameter][name] = value


class Twin:
    """A copy of an optimizer whose settings and counts are run-time numbers.

    The formulas read the real groups and state, so their stand-ins cannot go there.
    """

    def __init__(self, real: Optimizer, number: int, numbers: Numbers) -> None:
        self._real, self._number, self._numbers = real, number, numbers
        self.parameters = real._parameters()
        twin = self.optimizer = object.__new__(type(real))
        vars(twin).update(vars(real))
        twin.state = defaultdict(dict)
        for index, parameter in enumerate(self.parameters):
            state = real.state.get(parameter, {})
            twin.state[parameter] = _TracedState(numbers, (number, index), state)
        twin.param_groups = [
            {
                name: value
                if name in ("params", "param_names")
                else _stand_in(numbers, ("setting", number, index, name), value)
                for name, value in group.items()
            }
            for index, group in enumerate(real.param_groups)
        ]
        self._settings = [dict(each) for each in (vars(twin), *twin.param_groups)]
        attributes, groups = vars(real), vars(real)["param_groups"]
        names = [name for name, value in attributes.items() if is_constant(value)]
        numbers.watch(lambda: [attributes.get(name) for name in names])
        # A setting that is added later, such as a norm to clip to, has no formula in this plan.
        numbers.watch(lambda: [len(group.keys() - _NO_SETTINGS) for group in groups])

    def check_settings_are_unchanged(self) -> None:
        twin = self.optimizer
        for before, now in zip(self._settings, (vars(twin), *twin.param_groups), strict=True):
            for name, value in now.items():
                if not is_same(before.get(name, MISSING), value):
                    raise RuntimeError(
                        f"the graph called at {_C.user_line()} changes {name!r} of its "
                        f"{type(twin).__name__}, but build runs only when the graph is compiled; "
                        "set it between the calls, or keep it in the optimizer's state"
                    )

    def traced_update(
        self, capture: _C.Capture, names: dict[int, str], variables: dict[str, Tensor]
    ) -> Update:
        """What the steps so far leave to the host. It adds their state to `variables`."""
        real = self._real
        update = Update(real, self._numbers, Entries([], [], []), Entries([], [], []))
        for index, parameter in enumerate(self.parameters):
            for name, value in self.optimizer.state[parameter].items():
                if isinstance(value, Tensor):
                    label = f"{names[id(parameter)]}-{STATE_NAMES.get(name, name)}"
                    if label in variables:  # Two optimizers have this parameter.
                        label += f"-{self._number}"
                    if not capture.name_variable(value, label):
                        raise RuntimeError(_unsupported(real, name))
                    variables[label] = value
                    update.tensors.add(index, name, label)
                elif type(value) is Varying:
                    update.counts.add(index, name, value.formula)
                elif name not in real.state.get(parameter, {}):
                    raise RuntimeError(_unsupported(real, name))
        return update


def _unsupported(optimizer: Optimizer, name: str) -> str:
    return (
        f"{type(optimizer).__name__} makes its state {name!r} in its first step, which a graph "
        "cannot repeat; make it beforehand, or take one eager step first"
    )
