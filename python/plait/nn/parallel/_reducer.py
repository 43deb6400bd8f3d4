"""Averages the gradients of local parameters over all ranks, while the backward pass goes on."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from plait import _C
from plait._core import tracing
from plait._core.dtypes import HALF_TYPES
from plait._ops.conversion import copy_of_array
from plait._ops.layouts import empty_alike
from plait._tensor import Tensor
from plait.autograd import _passes, no_grad

_reducers: weakref.WeakSet[Reducer] = weakref.WeakSet()


class BucketLimit(NamedTuple):
    """A bucket is full at so many parameters, or at so many bytes."""

    parameters: float
    nbytes: float


def _in_buckets(parameters: Iterable[Tensor], limit: BucketLimit) -> list[list[Tensor]]:
    buckets: list[list[Tensor]] = []
    nbytes = 0
    for parameter in parameters:
        if not buckets or len(buckets[-1]) >= limit.parameters or nbytes >= limit.nbytes:
            buckets.append([])
            nbytes = 0
        buckets[-1].append(parameter)
        nbytes += parameter.nbytes
    return buckets


class _Reduction:
    """The transfers of one backward pass, each on the second stream.

    Buckets start in one fixed order, whatever order their gradients arrive in on each rank. The
    last also carries a count, for each parameter, of the ranks that used it.
    """

    def __init__(self, buckets: list[list[Tensor]], used: set[Tensor]) -> None:
        self._buckets, self._used = buckets, used
        self._arrived: set[Tensor] = set()
        self._started: list[_C.Pending] = []
        self._sums: dict[Tensor, Tensor] = {}
        self._users: Tensor | None = None
        self._starts_early = True

    def take(self, parameter: Tensor, is_nested: bool) -> None:
        """Starts the buckets that this gradient completes."""
        if parameter in self._sums:
            raise RuntimeError(
                f"DistributedDataParallel: a parameter of shape {tuple(parameter.shape)} got "
                "another gradient while its first was being averaged, from a backward pass inside "
                "the backward pass; recompute with plait.utils.checkpoint instead"
            )
        self._arrived.add(parameter)
        # Each nested pass may add to the same gradient.
        self._starts_early &= not is_nested
        while self._starts_early and len(self._started) < len(self._buckets):
            if not self._arrived.issuperset(self._buckets[len(self._started)]):
                return
            self._start_next()

    def _is_used_here(self, parameter: Tensor) -> bool:
        return parameter in self._used and parameter._has_grad

    def _addend(self, parameter: Tensor) -> Tensor:
        """The gradient itself, unless it is too narrow for a sum or may have to stay as it is."""
        grad = parameter.grad
        is_narrow = parameter.dtype in HALF_TYPES and not _C.reduces_in_16_bits()
        if grad is None or is_narrow or parameter not in self._used:
            addend = empty_alike(parameter, _C.dtype.float32 if is_narrow else parameter.dtype)
            grad = addend.zero_() if grad is None else addend.copy_(grad)
        return grad.div_(_C.world_size())

    @no_grad()
    def _start_next(self) -> None:
        bucket = self._buckets[len(self._started)]
        addends = [self._addend(parameter) for parameter in bucket]
        self._sums.update(zip(bucket, addends, strict=True))
        if bucket is self._buckets[-1]:
            self._users = self._flags_beside(addends[0])
            addends.append(self._users)
        self._started.append(_C.start_all_reduce(addends))

    def _flags_beside(self, like: Tensor) -> Tensor:
        flags = list(map(self._is_used_here, self._sums))
        if all(flags):  # A fill does not make a GPU wait for a copy.
            return _C.empty((len(flags),), _C.dtype.float32, None, None, like.is_cuda).fill_(1)
        return _C.to_device(copy_of_array("DDP", np.array(flags, np.float32), None), like.is_cuda)

    def wait(self) -> None:
        """Waits for the buckets that have started."""
        for pending in self._started:
            pending.wait()

    @no_grad()
    def finish(self) -> None:
        """Gives its average to each parameter that some rank used, and leaves the others alone."""
        while len(self._started) < len(self._buckets):
            self._start_next()
        self.wait()
        is_used = list(map(self._is_used_here, self._sums))
        if self._users is not None and not all(is_used) and not _C.is_fake(self._users):
            is_used = list(map(bool, self._users.tolist()))
        for (parameter, total), used in zip(self._sums.items(), is_used, strict=True):
            if not used or (grad := parameter.grad) is total:
                continue
            if grad is None:
                parameter.grad = _C.cast(total, parameter.dtype)
            else:
                grad.copy_(total)


class Reducer:
    """Watches parameters, and averages their gradients in each backward pass that is to sync.

    The parameters' hooks hold it weakly, and go when it does.
    """

    def __init__(
        self, limit: BucketLimit, syncs_now: Callable[[], bool], after_sync: Callable[[], None]
    ) -> None:
        self._limit, self._syncs_now, self._after_sync = limit, syncs_now, after_sync
        self._trained: list[Tensor] = []
        self._removers: dict[Tensor, Callable[[], None]] = {}
        # These have had a gradient on this rank since the last average.
        self._used: set[Tensor] = set()
        self._is_in_pass = False
        # Whether a forward that this pass goes through was to sync; None before it meets one.
        self._forward_syncs: bool | None = None
        self._reduction: _Reduction | None = None
        _reducers.add(self)

    def __del__(self) -> None:
        for remove in self._removers.values():
            remove()

    def watch(self, parameters: Iterable[Tensor]) -> None:
        """From now on these are the parameters, of which some may be new or just unfrozen."""
        self._trained = [one for one in parameters if one.requires_grad]
        self._let_go(self._removers.keys() - set(self._trained))
        new = [one for one in self._trained if one not in self._removers]
        # Two reducers would sum one gradient at once, so that of the latest forward takes it over.
        for other in _reducers if new else ():
            self._used |= other._let_go(other._removers.keys() & new)
        watched = weakref.ref(self)

        def take(parameter: Tensor) -> None:
            if (reducer := watched()) is not None:
                reducer._take(parameter)

        for parameter in new:
            # Last, so that no hook of the user's reads a gradient that is being summed.
            self._removers[parameter] = parameter._add_post_accumulate_hook(take, True)

    def _let_go(self, parameters: set[Tensor]) -> set[Tensor]:
        """Returns those of them whose gradients are still to be averaged."""
        for parameter in parameters:
            self._removers.pop(parameter)()
        used = self._used & parameters
        self._used -= used
        return used

    def watch_output(self, output: Tensor) -> None:
        """A pass through `output` syncs if this forward does, even if it reaches no parameter."""
        watched, syncs = weakref.ref(self), self._syncs_now()

        def reached(_: Tensor) -> None:
            if (reducer := watched()) is not None:
                reducer._reach_output(syncs)

        output._add_hook(reached)

    def _join_pass(self) -> _passes.BackwardPass | None:
        """None while a graph is traced, which averages the gradients by itself."""
        current = _passes.state.current if tracing.state.tracer is None else None
        if current is not None and not self._is_in_pass:
            self._is_in_pass = True
            current.at_end(self._end_pass)
        return current

    def _begin(self) -> _Reduction:
        if self._reduction is None:
            # The last layers have their gradients first.
            order = (p for p in reversed(self._trained) if p.requires_grad and p in self._removers)
            self._reduction = _Reduction(_in_buckets(order, self._limit), self._used)
        return self._reduction

    def _reach_output(self, syncs: bool) -> None:
        if (current := self._join_pass()) is None:
            return
        self._forward_syncs = self._forward_syncs or syncs
        if syncs and current.fills_every_leaf and not current.is_nested:
            self._begin()

    def _take(self, parameter: Tensor) -> None:
        if (current := self._join_pass()) is None:
            return
        self._used.add(parameter)
        syncs = self._syncs_now() if self._forward_syncs is None else self._forward_syncs
        if syncs or self._reduction is not None:
            self._begin().take(parameter, current.is_nested)

    def _end_pass(self, has_succeeded: bool) -> None:
        reduction, self._reduction = self._reduction, None
        self._is_in_pass, self._forward_syncs = False, None
        if reduction is None:
            return
        if not has_succeeded:
            return reduction.wait()
        reduction.finish()
        self._used.clear()
        self._after_sync()
