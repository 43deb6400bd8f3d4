"""Traces an optimizer's step once, with its settings and counts as run-time numbers."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from plait._tensor import Tensor
from plait.nn.graph._tracer import Tracer
from plait.nn.graph._varying import Numbers, Varying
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


def _stand_in(numbers: Numbers, read: Callable[[], Any]) -> Any:
    value = read()
    if _is_number(value):
        return Varying(numbers, read)
    if isinstance(value, tuple | list) and all(map(_is_number, value)):
        return tuple(Varying(numbers, lambda i=i: read()[i]) for i in range(len(value)))  # type: ignore[misc]
    if isinstance(value, Tensor):
        numbers.assume(lambda: id(read()))
        return value
    return numbers.assume(read)


class _TracedState(dict[str, Any]):
    """Stands for one parameter's state. A count that is not there yet starts from its default."""

    def __init__(self, numbers: Numbers, real: Callable[[], State]) -> None:
        super().__init__()
        self._numbers, self._real = numbers, real
        for name in real():
            self[name] = _stand_in(numbers, lambda name=name: real().get(name))  # type: ignore[misc]

    def get(self, name: str, default: Any = None, /) -> Any:
        if name in self or not _is_number(default):
            return super().get(name, default)
        real = self._real
        return Varying(self._numbers, lambda: real().get(name, default))


class TracedUpdate:
    """The host's share of a traced step: it keeps the optimizer's own state dict up to date."""

    def __init__(self, tracer: Tracer, optimizer: Optimizer, names: dict[int, str]) -> None:
        self._optimizer, self._numbers = optimizer, tracer.numbers
        self._tensors: list[tuple[Tensor, str, Tensor]] = []
        self._counts: list[tuple[Tensor, str, Callable[[], Any]]] = []
        traced = {
            parameter: _TracedState(tracer.numbers, lambda p=parameter: optimizer.state.get(p, {}))  # type: ignore[misc]
            for parameter in optimizer._parameters()
        }
        self._trace_step(traced)
        for parameter, state in traced.items():
            for name, value in state.items():
                if isinstance(value, Tensor):
                    label = f"{names[id(parameter)]}-{STATE_NAMES.get(name, name)}"
                    if not tracer.capture.name_variable(value, label):
                        raise RuntimeError(_unsupported(optimizer, name))
                    self._tensors.append((parameter, name, value))
                elif type(value) is Varying:
                    self._counts.append((parameter, name, value.formula))
                elif name not in optimizer.state.get(parameter, {}):
                    raise RuntimeError(_unsupported(optimizer, name))

    def _trace_step(self, traced: dict[Tensor, _TracedState]) -> None:
        optimizer, numbers = self._optimizer, self._numbers

        def setting(index: int, name: str) -> Any:
            return optimizer.param_groups[index].get(name)

        # The formulas read the real groups, so the stand-ins go to a copy of the optimizer.
        twin = object.__new__(type(optimizer))
        vars(twin).update(vars(optimizer))
        twin.state = defaultdict(dict, traced)
        twin.param_groups = [
            {
                name: value
                if name in ("params", "param_names")
                else _stand_in(numbers, functools.partial(setting, index, name))
                for name, value in group.items()
            }
            for index, group in enumerate(optimizer.param_groups)
        ]
        numbers.assume(lambda: [len(group["params"]) for group in optimizer.param_groups])
        twin.clip_grad()
        twin.step()

    def adopt_state(self) -> None:
        """Gives the optimizer the tensors that the plan made, once that has compiled."""
        optimizer = self._optimizer
        for parameter, name, tensor in self._tensors:
            optimizer.state[parameter][name] = tensor
        tensors = self._tensors
        self._numbers.assume(
            lambda: all(optimizer.state.get(p, {}).get(name) is held for p, name, held in tensors)
        )

    def count_step(self) -> None:
        values = [formula() for _, _, formula in self._counts]
        for (parameter, name, _), value in zip(self._counts, values, strict=True):
            self._optimizer.state[parameter][name] = value


def _unsupported(optimizer: Optimizer, name: str) -> str:
    return (
        f"{type(optimizer).__name__} makes its state {name!r} in its first step, which a graph "
        "cannot repeat; make it beforehand, or take one eager step first"
    )
