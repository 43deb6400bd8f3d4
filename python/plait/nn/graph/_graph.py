"""The class that users subclass."""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from plait import _C, _tracing
from plait._tensor import Tensor
from plait.amp import GradScaler, StaticGradScaler
from plait.nn.graph import _arguments, _state
from plait.nn.graph._config import GraphConfig, GraphModule
from plait.nn.graph._plan import Parts, Plan
from plait.nn.graph._report import MemoryReport
from plait.nn.modules.module import Module
from plait.optim.lr_scheduler import LRScheduler
from plait.optim.optimizer import Optimizer

_instances: collections.Counter[str] = collections.Counter()


class Graph:
    """Compiles `build` into a plan on the first call, and runs that on every call.

    Subclass it, call `super().__init__()`, assign modules, and define `build`. With an optimizer,
    `build` calls `backward()` and each call is one whole training step.
    """

    def __init__(
        self, *, debug_v_level: int = -1, debug_ranks: int | Sequence[int] | None = None
    ) -> None:
        kind = type(self).__name__
        self._name = f"{kind}_{_instances[kind]}"
        _instances[kind] += 1
        self._parts = Parts()
        self._schedulers: list[LRScheduler] = []
        self._plans: dict[Hashable, Plan] = {}
        self._latest: Plan | None = None
        self._modes: list[tuple[Module, bool]] = []
        self._calls = 0
        self._lock = threading.Lock()
        self.debug(debug_v_level, ranks=debug_ranks)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """What the graph computes. It is traced, so its tensors have shapes but no values."""
        raise NotImplementedError(f"{type(self).__name__} must define build")

    @staticmethod
    def trace(function: Callable[..., Any]) -> Graph:
        """A graph whose `build` is `function`."""
        name = getattr(function, "__name__", type(function).__name__)
        graph: Graph = type(f"{name}_graph", (Graph,), {"build": staticmethod(function)})()
        return graph

    @property
    def name(self) -> str:
        """The name of the class, and the number of this instance of it."""
        return self._name

    @property
    def config(self) -> GraphConfig:
        """Mixed precision, micro-batches and ZeRO."""
        return self._parts.config

    @property
    def training(self) -> bool:
        """Whether it has an optimizer."""
        return self.config.training

    @property
    def is_compiled(self) -> bool:
        """Whether it has a plan."""
        return self._latest is not None

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor | Optimizer):
            advice = "put it in a module" if isinstance(value, Tensor) else "use add_optimizer()"
            raise AttributeError(f"a graph cannot hold the {type(value).__name__} {name}; {advice}")
        parts = vars(self).get("_parts")
        if not isinstance(value, Module):
            if parts is not None and name in parts.modules:
                raise AttributeError(f"{name} is a module of the graph, and must stay one")
            return super().__setattr__(name, value)
        if parts is None:
            raise AttributeError(f"call super().__init__() before assigning the module {name}")
        parts.config._check_open(f"assigning the module {name}")
        parts.modules[name] = value
        vars(self).pop(name, None)
        GraphModule._reached_from = weakref.ref(parts.config)

    def __getattr__(self, name: str) -> Any:
        parts = vars(self).get("_parts")
        if parts is None:
            raise AttributeError(f"{type(self).__name__} has no {name!r}; call super().__init__()")
        if name not in parts.modules:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        GraphModule._reached_from = weakref.ref(parts.config)
        return parts.modules[name]

    def add_optimizer(
        self, optim: Optimizer, *, lr_sch: LRScheduler | None = None, is_sparse: bool = False
    ) -> None:
        """Makes each call a training step, after which `lr_sch` takes a step too.

        `is_sparse` is a hint: gradients are dense, and so is the update.
        """
        self.config._check_open("add_optimizer")
        if not isinstance(optim, Optimizer):
            raise AssertionError(f"add_optimizer: expected an optimizer, not {optim!r}")
        if lr_sch is not None:
            if not isinstance(lr_sch, LRScheduler) or lr_sch.optimizer is not optim:
                raise AssertionError("add_optimizer: lr_sch must be a scheduler of that optimizer")
            self._schedulers.append(lr_sch)
        self._parts.optimizers.append(optim)
        self.config.training = True

    def set_grad_scaler(self, grad_scaler: GradScaler | StaticGradScaler) -> None:
        """Scales the loss up for the backward pass, and the gradients down again."""
        self.config._check_open("set_grad_scaler")
        if not isinstance(grad_scaler, GradScaler | StaticGradScaler):
            raise AssertionError(f"set_grad_scaler: expected a scaler of amp, not {grad_scaler!r}")
        self._parts.scaler = grad_scaler

    def debug(
        self,
        v_level: int = -1,
        *,
        ranks: int | Sequence[int] | None = None,
        max_py_stack_depth: int = 2,
        only_user_py_stack: bool = True,
        op_repr_with_py_stack: bool = False,
    ) -> None:
        """Logs the memory of each plan as it is compiled, in more detail from 0 to 3; -1 is off.

        `ranks` are those that log: by default rank 0, and all for -1. The log always shows one line
        of the user's program for a tensor, so the other arguments change nothing.
        """
        if not isinstance(v_level, int) or not -1 <= v_level <= 3:
            raise AssertionError(f"debug: v_level must be from -1 to 3, not {v_level!r}")
        chosen = [ranks or 0] if ranks is None or isinstance(ranks, int) else list(ranks)
        self._log_level = v_level + 1 if -1 in chosen or _C.rank() in chosen else 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _tracing.state.tracer is not None:
            raise RuntimeError(
                f"{self.name} was called in a graph's build, at {_C.user_line()}; call its modules"
            )
        kwargs = dict(sorted(kwargs.items()))
        signature = _arguments.signature_of((args, kwargs))
        with self._lock:
            plan = self._plans.get(signature)
            if plan is None or not plan.is_current():
                # Its memory goes before the next plan's comes.
                self._plans.pop(signature, None)
                plan = self._latest = None
                plan = self._plans[signature] = self._compile(args, kwargs)
            self._latest = plan
            result = plan.run(_arguments.tensors_in((args, kwargs)))
            self._calls += 1
            for scheduler in self._schedulers:
                scheduler.step()
            return result

    @contextmanager
    def _modes_of_first_compile(self) -> Iterator[None]:
        """A graph keeps the `training` flags that its modules had when it was first called."""
        now = [(m, m.training) for top in self._parts.modules.values() for m in top.modules()]
        for module, mode in self._modes:
            module.training = mode
        try:
            yield
        finally:
            for module, mode in now:
                module.training = mode
        self._modes = self._modes or now

    def _compile(self, args: Any, kwargs: Any) -> Plan:
        with self._modes_of_first_compile():
            plan = Plan(self._parts, self.build, args, kwargs)
        self.config._is_fixed = True
        if level := max(self._log_level, _C.log_verbosity()):
            for line in plan.executor.memory_log(self.name, level):
                _C.log(line)
        return plan

    def memory_report(self) -> MemoryReport:
        """This rank's memory in the plan of the latest call."""
        if self._latest is None:
            raise AssertionError("memory_report: the graph has no plan yet; call it first")
        return MemoryReport(self.name, self._latest.executor)

    def state_dict(self, destination: dict[str, Any] | None = None) -> dict[str, Any]:
        """Each module's state dict by its name; once it trains, the optimizers' state too."""
        state = collections.OrderedDict() if destination is None else destination
        state.update((name, module.state_dict()) for name, module in self._parts.modules.items())
        if self.training and self._calls:
            state.update(_state.training_state(self._parts, self._calls))
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Carries on from a `state_dict`, in the layouts that the parameters have now."""
        self.config._check_open("load_state_dict")
        self._calls = _state.load(self._parts, state_dict, strict)
        for scheduler in self._schedulers:
            for _ in range(scheduler.last_epoch, self._calls):
                scheduler.step()

    def __repr__(self) -> str:
        lines = [f"{self.name}(training={self.training}, plans={len(self._plans)})"]
        for name, module in self._parts.modules.items():
            lines.append(f"  ({name}): " + repr(module).replace("\n", "\n  "))
        return "\n".join(lines)
