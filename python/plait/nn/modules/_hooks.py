"""The hooks of one module, and the call that runs them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from plait import _C
from plait._tensor import Tensor
from plait.autograd._handle import RemovableHandle

_Grads = tuple[Tensor | None, ...]


@dataclasses.dataclass(eq=False)
class Hook:
    """One registration of a function."""

    function: Callable[..., Any]
    with_kwargs: bool
    # False for a hook that ties this very module to other ranks.
    is_copied: bool = True


def _needs_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _watched(values: tuple[Any, ...], on_grads: Callable[[_Grads], _Grads]) -> tuple[Any, ...]:
    """`values` again, such that their gradients pass through `on_grads` all at once."""
    places = [place for place, value in enumerate(values) if _needs_grad(value)]
    if not places:
        return values
    count = len(values)

    def backward(grads: list[Tensor | None], _restore: object) -> list[Tensor | None]:
        by_place = dict(zip(places, grads, strict=True))
        changed = on_grads(tuple(map(by_place.get, range(count))))
        return [changed[place] for place in places]

    inputs = [values[place] for place in places]
    aliases = [each.detach() for each in inputs]
    differentiable, dirty = [True] * len(places), [False] * len(places)
    outputs = _C.record_function(
        "BackwardHook", inputs, aliases, differentiable, dirty, backward, lambda: None
    )
    replaced = dict(zip(places, outputs, strict=True))
    return tuple(replaced.get(place, value) for place, value in enumerate(values))


class Hooks:
    """What runs before a module's forward, after it, and in its backward pass."""

    def __init__(self) -> None:
        self.by_kind: dict[str, list[Hook]] = {"before": [], "after": [], "backward": []}
        # What such hooks add to the module, each as a function of it.
        self.attributes: dict[str, Callable[[Any], Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """What a deep copy or a pickle of the module takes along."""
        copied = {
            kind: [hook for hook in hooks if hook.is_copied] for kind, hooks in self.by_kind.items()
        }
        return {**vars(self), "by_kind": copied, "attributes": {}}

    def add(self, kind: str, hook: Hook, prepend: bool) -> RemovableHandle:
        """Registers `hook`, first or last of its kind."""
        hooks = self.by_kind[kind]
        hooks.insert(0 if prepend else len(hooks), hook)
        return RemovableHandle(lambda: hooks.remove(hook) if hook in hooks else None)

    def around_forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls the module with its hooks, which may remove themselves meanwhile."""
        for hook in tuple(self.by_kind["before"]):
            if hook.with_kwargs:
                args, kwargs = hook.function(module, args, kwargs) or (args, kwargs)
            elif (result := hook.function(module, args)) is not None:
                args = result if isinstance(result, tuple) else (result,)

        watch = None
        if self.by_kind["backward"] and _C.is_grad_enabled():
            watch = _BackwardWatch(module, tuple(self.by_kind["backward"]), args)
            args = _watched(args, watch.at_inputs)
        output = module.forward(*args, **kwargs)

        for hook in tuple(self.by_kind["after"]):
            given = (args, kwargs) if hook.with_kwargs else (args,)
            if (result := hook.function(module, *given, output)) is not None:
                output = result
        if watch is None:
            return output
        if not isinstance(output, tuple):
            return _watched((output,), watch.at_outputs)[0]
        outputs = _watched(output, watch.at_outputs)
        return output._make(outputs) if hasattr(output, "_make") else outputs


class _BackwardWatch:
    """Pairs the gradients of one call's outputs with those of its inputs."""

    def __init__(self, module: Any, hooks: tuple[Hook, ...], args: tuple[Any, ...]) -> None:
        self.module, self.hooks = module, hooks
        self.input_count, self.reaches_inputs = len(args), any(map(_needs_grad, args))
        self.grad_output: _Grads = ()

    def at_outputs(self, grads: _Grads) -> _Grads:
        self.grad_output = grads
        if not self.reaches_inputs:
            self.at_inputs((None,) * self.input_count)
        return grads

    def at_inputs(self, grads: _Grads) -> _Grads:
        grad_output, self.grad_output = self.grad_output, ()
        for hook in self.hooks:
            result = hook.function(self.module, grads, grad_output)
            if result is not None and len(result) != len(grads):
                raise RuntimeError(f"a backward hook gave {len(result)} gradients for {len(grads)}")
            grads = grads if result is None else tuple(result)
        return grads
