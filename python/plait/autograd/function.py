"""Functions with a backward pass of their own."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from plait import _C
from plait._core import autocast, tracing
from plait._ops.layouts import summed_sbps
from plait._ops.published import Methods
from plait.autograd._grad_mode import no_grad

if TYPE_CHECKING:
    from plait._tensor import Tensor

__all__ = ["Function", "FunctionCtx"]


def _zeros_maker(like: Tensor) -> Callable[[], Tensor]:
    """It holds the tensor's meta, not its memory."""
    shape, dtype, is_cuda = like.shape, like.dtype, like.is_cuda
    placement = like.placement if like.is_global else None
    sbps = summed_sbps(like) if placement else None
    return lambda: _C.empty(shape, dtype, placement, sbps, is_cuda).zero_()


class FunctionCtx:
    """What `forward` leaves for `backward`. Any other attribute may be set on it too."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._saved: tuple[Any, ...] | None = ()
        self._versions: list[int | None] = []
        self._tracked: Callable[[int, Tensor], Tensor] = lambda index, saved: saved
        self._dirty: tuple[Tensor, ...] = ()
        self._constants: tuple[Tensor, ...] = ()
        self._materializes = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keeps tensors for `saved_tensors`."""
        if not all(one is None or isinstance(one, _C.TensorBase) for one in tensors):
            raise TypeError("save_for_backward takes tensors; set other values as attributes")
        self._saved = tensors

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """The saved tensors; an error if one has been changed since."""
        if self._saved is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, but the saved tensors have "
                "been freed; pass retain_graph=True the first time"
            )
        for saved, version in zip(self._saved, self._versions, strict=False):
            if version is not None and saved._version != version:
                raise RuntimeError(
                    f"a saved tensor of shape {tuple(saved.shape)} has been modified by an "
                    "inplace operation; clone() it first"
                )
        values = (each.get() if isinstance(each, _C.SavedTensor) else each for each in self._saved)
        return tuple(
            None if saved is None else self._tracked(index, saved)
            for index, saved in enumerate(values)
        )

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Says that `forward` has changed these inputs in place, and returns them."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Says that these outputs have no gradient."""
        self._constants = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None in place of zeros for an output that was not used."""
        self._materializes = value

    def _release(self) -> None:
        if self._saved:
            self._saved = None


class Function:
    """Subclass it with static `forward(ctx, ...)` and `backward(ctx, ...)`, and call `apply`."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        """Computes the outputs. No gradients are recorded inside."""
        raise NotImplementedError("a subclass of autograd.Function must define forward")

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        """Takes a gradient for each output, and returns one, or None, for each input."""
        raise NotImplementedError("a subclass of autograd.Function must define backward")

    def __call__(self, *args: Any) -> Any:
        raise RuntimeError(f"call {type(self).__name__}.apply(...), not an instance of the class")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """Runs `forward`, and records `backward` as its gradient."""
        ctx = FunctionCtx(tuple(isinstance(a, _C.TensorBase) and a.requires_grad for a in args))
        tracer = tracing.state.tracer
        number = 0 if tracer is None else tracer.new_function()
        with no_grad(), nullcontext() if tracer is None else tracer.function(number):
            if setup_context := getattr(cls, "setup_context", None):
                result = cls.forward(*args)
                setup_context(ctx, args, result)
            else:
                result = cls.forward(ctx, *args)
        if not (_C.is_grad_enabled() and any(ctx.needs_input_grad)):
            return result
        results, backward = list(result) if isinstance(result, tuple) else [result], cls.backward
        if tracer is not None:
            backward = tracer.function_backward(number, results, backward)
        outputs = _record(cls, backward, ctx, args, results)
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def _can_be_recomputed(tensor: Tensor, is_input: bool) -> bool:
    """Whether another object with its values would do, as it would not for a parameter."""
    is_plain = type(tensor).__base__ is Methods and not vars(tensor)
    return is_plain and (is_input or not tensor.requires_grad)


def _keep_saved(
    name: str,
    ctx: FunctionCtx,
    inputs: list[Tensor],
    outputs: list[Tensor],
    differentiable: list[bool],
    dirty: list[bool],
) -> dict[int, tuple[int, bool]]:
    """Puts the saved tensors in the form in which they wait for the backward pass.

    Returns, for each that has lost its place in the graph, its number and whether that counts the
    outputs or the inputs.
    """
    sources: dict[int, tuple[int, bool]] = {}
    kept: list[Any] = list(ctx._saved or ())
    is_checkpointing = _C.is_checkpointing()
    for index, tensor in enumerate(kept):
        if tensor is None:
            continue
        for number, output in enumerate(outputs):
            is_made_here = dirty[number] or not output.requires_grad
            if tensor is output and differentiable[number] and is_made_here:
                # It is kept without its link to the node, which would be a cycle.
                sources[index], kept[index] = (number, True), tensor.detach()
        as_input = next((n for n, one in enumerate(inputs) if one is kept[index]), None)
        if is_checkpointing and _can_be_recomputed(kept[index], as_input is not None):
            kept[index] = _C.SavedTensor(tensor, name)
            if as_input is not None:
                sources[index] = as_input, False
    ctx._saved = tuple(kept)
    ctx._versions = [one._version if isinstance(one, _C.TensorBase) else None for one in kept]
    return sources


def _record(
    function: type[Function],
    own_backward: Callable[..., Any],
    ctx: FunctionCtx,
    args: tuple[Any, ...],
    results: list[Any],
) -> list[Any]:
    input_places = [i for i, arg in enumerate(args) if isinstance(arg, _C.TensorBase)]
    output_places = [i for i, one in enumerate(results) if isinstance(one, _C.TensorBase)]
    outputs = [results[place] for place in output_places]
    argument_count, result_count = len(args), len(results)
    zeros = [_zeros_maker(output) for output in outputs]
    dirty = [any(output is one for one in ctx._dirty) for output in outputs]
    differentiable = [
        output.dtype.is_floating_point and not any(output is one for one in ctx._constants)
        for output in outputs
    ]
    ctx._dirty = ctx._constants = ()
    # Under autocast a gradient may have 16 bits where a saved tensor has 32.
    precision = autocast.mixed_inputs_only()

    inputs = [args[place] for place in input_places]
    sources = _keep_saved(function.__name__, ctx, inputs, outputs, differentiable, dirty)

    def backward(
        grads: list[Tensor | None], attach: Callable[[Tensor, int, bool], Tensor]
    ) -> list[Tensor | None]:
        given: list[Tensor | None] = [None] * result_count
        for place, grad, make_zeros in zip(output_places, grads, zeros, strict=True):
            given[place] = make_zeros() if grad is None and ctx._materializes else grad
        untracked = ctx._tracked
        ctx._tracked = lambda i, tensor: attach(tensor, *sources[i]) if i in sources else tensor
        try:
            with autocast.restored(precision):
                returned = own_backward(ctx, *given)
        finally:
            ctx._tracked = untracked
        returned = returned if isinstance(returned, tuple | list) else (returned,)
        extra = returned[argument_count:]
        if len(returned) < argument_count or any(one is not None for one in extra):
            raise RuntimeError(
                f"{function.__name__}.backward returned {len(returned)} gradients, but forward "
                f"has {argument_count} inputs; return None for those that have none"
            )
        if not all(one is None or isinstance(one, _C.TensorBase) for one in returned):
            raise TypeError(f"{function.__name__}.backward must return tensors or None")
        return [returned[place] for place in input_places]

    tracked = _C.record_function(
        function.__name__, inputs, outputs, differentiable, dirty, backward, ctx._release
    )
    for place, tensor in zip(output_places, tracked, strict=True):
        results[place] = tensor
    return results
