"""Learning-rate schedules. Call `step()` after each step of the optimizer, or each epoch.

As in PyTorch, most schedules change the rate that they find rather than set one, so that several
can act on one optimizer.
"""

from __future__ import annotations

import bisect
import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, SupportsFloat

from plait._core.undo_log import undone_on_failure
from plait.optim.optimizer import Optimizer

__all__ = [
    "ChainedScheduler", "ConstantLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts",
    "ExponentialLR", "LRScheduler", "LambdaLR", "LinearLR", "MultiStepLR", "PolynomialLR",
    "ReduceLROnPlateau", "SequentialLR", "StepLR",
]  # fmt: skip

# The optimizer's rates at the time of a state dict. Another scheduler, or the script, may have
# changed them since this scheduler's last step.
_RATES = "_optimizer_lrs"


class LRScheduler:
    """The base class. A subclass defines `get_lr` for the step `last_epoch`."""

    _unsaved: tuple[str, ...] = ("optimizer",)

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"a scheduler needs an optimizer, not a {type(optimizer).__name__}")
        for group in optimizer.param_groups:
            if last_epoch == -1:
                group.setdefault("initial_lr", group["lr"])
            elif "initial_lr" not in group:
                raise KeyError("to resume at last_epoch, every group needs its 'initial_lr'")
        self.optimizer, self.last_epoch = optimizer, last_epoch
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
        # A smooth schedule that resumes at `last_epoch` keeps the rates that it finds.
        self._is_starting = True
        self.step()
        self._is_starting = False

    def _current(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _set(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate
        self._last_lr = self._current()

    def _scaled(self, factor: float) -> list[float]:
        return [rate * factor for rate in self._current()]

    def _restart(self) -> None:
        self._set(self.base_lrs)
        self.last_epoch = -1
        self.step()

    def get_lr(self) -> list[float]:
        """The rate of each group for the step `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr")

    def get_last_lr(self) -> list[float]:
        """The rates that the last `step` set."""
        return self._last_lr

    def step(self) -> None:
        """Moves on by one step, and sets the optimizer's rates."""
        self.last_epoch += 1
        self._set(self.get_lr())

    def state_dict(self) -> dict[str, Any]:
        """The progress, the settings and the optimizer's present rates, as plain values."""
        own = {name: value for name, value in vars(self).items() if name not in self._unsaved}
        return copy.deepcopy(own | {_RATES: self._current()})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Goes on from a saved state, and gives the optimizer the rates that it had then.

        So the optimizer and its schedulers may be loaded in any order.
        """
        saved = copy.deepcopy({k: v for k, v in state_dict.items() if k not in self._unsaved})
        rates = list(saved.pop(_RATES, None) or saved.get("_last_lr", ()))
        for name in ("base_lrs", "min_lrs"):
            if name in saved:  # A group that has been added since keeps its own.
                saved[name] = [*saved[name], *getattr(self, name, [])[len(saved[name]) :]]
        vars(self).update(saved)
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate


_LRScheduler = LRScheduler


class LambdaLR(LRScheduler):
    """The first rate times a function of the step: one function, or one for each group."""

    _unsaved = ("optimizer", "lr_lambdas")

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        count = len(optimizer.param_groups)
        self.lr_lambdas = (
            list(lr_lambda) if isinstance(lr_lambda, Sequence) else [lr_lambda] * count
        )
        if len(self.lr_lambdas) != count:
            raise ValueError(f"LambdaLR: {len(self.lr_lambdas)} functions for {count} groups")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [rate * factor(self.last_epoch) for rate, factor in pairs]


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        if step_size < 1:
            raise ValueError(f"StepLR: step_size must be positive, not {step_size}")
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        is_due = self.last_epoch > 0 and self.last_epoch % self.step_size == 0
        return self._scaled(self.gamma if is_due else 1)


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each milestone."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = sorted(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scaled(self.gamma ** self.milestones.count(self.last_epoch))


class ExponentialLR(LRScheduler):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scaled(self.gamma if self.last_epoch and not self._is_starting else 1)


class _FactorLR(LRScheduler):
    """A schedule that is the first rate times `_factor(step)`."""

    def _factor(self, step: int) -> float:
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        if self._is_starting and self.last_epoch:
            return self._current()
        before = self._factor(self.last_epoch - 1) if self.last_epoch else 1
        return self._scaled(self._factor(self.last_epoch) / before if before else 1)


class ConstantLR(_FactorLR):
    """Keeps the rate at `factor` of itself for the first `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not 0 < factor <= 1:
            raise ValueError(f"ConstantLR: factor must lie in (0, 1], not {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return self.factor if step < self.total_iters else 1


class LinearLR(_FactorLR):
    """Moves the rate's factor from `start_factor` to `end_factor` in `total_iters` equal steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                f"LinearLR: start_factor must lie in (0, 1] and end_factor in [0, 1], not "
                f"{start_factor} and {end_factor}"
            )
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        progress = min(step / self.total_iters, 1) if self.total_iters else 0
        return self.start_factor + (self.end_factor - self.start_factor) * progress


class PolynomialLR(_FactorLR):
    """Takes the rate to zero in `total_iters` steps, along a power of the time that is left."""

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return math.pow(1 - min(step / self.total_iters, 1), self.power) if self.total_iters else 1


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


class CosineAnnealingLR(LRScheduler):
    """Follows a cosine down to `eta_min` in `T_max` steps, and then up again."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        if T_max < 1:
            raise ValueError(f"CosineAnnealingLR: T_max must be positive, not {T_max}")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        step, floor = self.last_epoch, self.eta_min
        if self._is_starting or not step:
            return self._current()
        height = _half_cosine(step / self.T_max)
        if (step - 1) % (2 * self.T_max) == self.T_max:  # No factor leads up from the bottom.
            pairs = zip(self._current(), self.base_lrs, strict=True)
            return [rate + (base - floor) * height for rate, base in pairs]
        factor = height / _half_cosine((step - 1) / self.T_max)
        return [floor + (rate - floor) * factor for rate in self._current()]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Cosine descents from the first rate: one of `T_0` steps, each next `T_mult` times as long."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        if not all(isinstance(each, int) and each > 0 for each in (T_0, T_mult)):
            raise ValueError(f"T_0 and T_mult must be positive integers, not {T_0} and {T_mult}")
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        step, period = self.last_epoch, self.T_0
        while step >= period and self.T_mult > 1:
            step, period = step - period, period * self.T_mult
        height = _half_cosine(step % period / period)
        return [self.eta_min + (base - self.eta_min) * height for base in self.base_lrs]


class _Combination(LRScheduler):
    _unsaved = ("optimizer", "_schedulers")

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler]) -> None:
        if not schedulers or any(each.optimizer is not optimizer for each in schedulers):
            raise ValueError(f"{type(self).__name__}: expected schedulers of the one optimizer")
        self.optimizer, self._schedulers = optimizer, list(schedulers)
        self.base_lrs, self.last_epoch, self._last_lr = schedulers[0].base_lrs, 0, self._current()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "_schedulers": [each.state_dict() for each in self._schedulers]
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        count = len(state_dict.get("_schedulers", ()))
        if count != len(self._schedulers):
            raise ValueError(
                f"load_state_dict: {count} schedulers are saved, but this {type(self).__name__} "
                f"has {len(self._schedulers)}"
            )
        with undone_on_failure(
            [partial(x.load_state_dict, x.state_dict()) for x in self._schedulers]
        ):
            for scheduler, saved in zip(self._schedulers, state_dict["_schedulers"], strict=True):
                scheduler.load_state_dict(saved)
        super().load_state_dict(state_dict)


class SequentialLR(_Combination):
    """One schedule after another, each starting afresh at its milestone."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        super().__init__(optimizer, schedulers)
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(f"SequentialLR: {len(schedulers)} schedulers, milestones {milestones}")
        self._milestones = list(milestones)
        self._restart()

    def step(self) -> None:
        self.last_epoch += 1
        active = self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in (0, *self._milestones):
            active._restart()
        else:
            active.step()
        self._last_lr = self._current()


class ChainedScheduler(_Combination):
    """Several schedules at once, each changing the rate that the one before has left."""

    def __init__(self, schedulers: Sequence[LRScheduler]) -> None:
        if not schedulers:
            raise ValueError("ChainedScheduler: expected at least one scheduler")
        super().__init__(schedulers[0].optimizer, schedulers)

    def step(self) -> None:
        self.last_epoch += 1
        for scheduler in self._schedulers:
            if not self.last_epoch:  # SequentialLR has started this chain afresh.
                scheduler.last_epoch = -1
            scheduler.step()
        self._last_lr = self._current()


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once a metric has not improved for over `patience` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0.0,
        eps: float = 1e-8,
    ) -> None:
        if factor >= 1 or mode not in ("min", "max") or threshold_mode not in ("rel", "abs"):
            raise ValueError(
                'ReduceLROnPlateau: expected a factor below 1, mode "min" or "max" and '
                f'threshold_mode "rel" or "abs", not {factor}, {mode!r} and {threshold_mode!r}'
            )
        count = len(optimizer.param_groups)
        self.min_lrs = list(min_lr) if isinstance(min_lr, Sequence) else [min_lr] * count
        if len(self.min_lrs) != count:
            raise ValueError(f"ReduceLROnPlateau: {len(self.min_lrs)} min_lr for {count} groups")
        self.optimizer, self.mode, self.factor, self.patience = optimizer, mode, factor, patience
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.cooldown, self.eps = cooldown, eps
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._last_lr = self._current()

    def _improves(self, metric: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return metric < bar if self.mode == "min" else metric > bar

    def step(self, metrics: SupportsFloat) -> None:  # type: ignore[override]
        """Takes the newest value of the metric."""
        metric = float(metrics)
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if self._improves(metric):
            self.best, self.num_bad_epochs = metric, 0
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        rates = self._current()
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            lowered = (max(a * self.factor, b) for a, b in zip(rates, self.min_lrs, strict=True))
            rates = [b if a - b > self.eps else a for a, b in zip(rates, lowered, strict=True)]
        self._set(rates)
