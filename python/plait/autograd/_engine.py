"""Starts a backward pass."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from plait import _C
from plait._core import tracing
from plait.autograd import _passes

if TYPE_CHECKING:
    from plait._tensor import Tensor


def _listed(op: str, what: str, given: Any, *, allow_none: bool = False) -> list[Any]:
    is_many = isinstance(given, Iterable) and not isinstance(given, _C.TensorBase)
    items = list(given) if is_many else [given]
    for item in items:
        if not isinstance(item, _C.TensorBase) and not (allow_none and item is None):
            raise TypeError(f"{op}: {what} must be tensors, but got {type(item).__name__}")
    return items


def _run(
    op: str, roots: Any, grads: Any, retain_graph: bool | None, create_graph: bool, inputs: Any
) -> list[Tensor | None]:
    roots = _listed(op, "the outputs", roots)
    if grads is None:
        grads = [None] * len(roots)
    wanted = [] if inputs is None else _listed(op, "the inputs", inputs)
    if inputs is not None and not wanted:
        raise RuntimeError(f"{op}: inputs cannot be empty")
    grads = _listed(op, "the gradients", grads, allow_none=True)
    retains = bool(create_graph if retain_graph is None else retain_graph)
    options = retains, bool(create_graph), wanted, op == "backward"
    tracer = tracing.state.tracer
    if tracer is None:
        return _passes.run(op == "backward" and not wanted, _C.backward, roots, grads, *options)
    with tracer.step.backward_pass():
        seeds = tracer.step.seeds(roots, grads) if op == "backward" else grads
        return _C.backward(roots, seeds, *options)


def backward(
    tensors: Tensor | Iterable[Tensor],
    grad_tensors: Tensor | Iterable[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensor | Iterable[Tensor] | None = None,
) -> None:
    """Adds the gradients of `tensors` to the `grad` of every leaf, or of `inputs` alone."""
    _run("backward", tensors, grad_tensors, retain_graph, create_graph, inputs)


def grad(
    outputs: Tensor | Iterable[Tensor],
    inputs: Tensor | Iterable[Tensor],
    grad_outputs: Tensor | Iterable[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool = False,
) -> tuple[Any, ...]:
    """The gradients of `outputs` with respect to `inputs`, each in its input's layout."""
    grads = _run("grad", outputs, grad_outputs, retain_graph, create_graph, inputs)
    for index, found in enumerate(grads):
        if found is None and not allow_unused:
            raise RuntimeError(
                f"grad: input {index} appears to not have been used in the graph; pass "
                "allow_unused=True to get None for it"
            )
    return tuple(grads)
