"""Random numbers for data: an order or an augmentation is a function of a seed and a position."""

from __future__ import annotations

import contextlib
import hashlib
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait import _C
from plait._core.global_mode import global_mode
from plait._ops.layouts import BROADCAST
from plait._ops.random import randint, randperm
from plait._tensor import Tensor


def draw_seed(generator: _C.Generator | None, *, is_shared: bool) -> int:
    """A shared seed is a global draw: all ranks make it, and get the same on any rank count."""
    everywhere: Any = {"placement": _C.placement.all("cpu"), "sbp": BROADCAST} if is_shared else {}
    with global_mode(False):  # As a decorator, it would hide the user's line from a report.
        return int(randint(2**62, (), generator=generator, **everywhere).item())


def as_indices(drawn: Tensor, size: int) -> NDArray[np.int64]:
    """Into `size` samples. A dry run does not make a large draw, and takes the samples in order."""
    return np.arange(len(drawn)) % size if _C.is_fake(drawn) else drawn.numpy()


@global_mode(False)
def permutation(count: int, generator: _C.Generator | None) -> NDArray[np.int64]:
    return as_indices(randperm(count, generator=generator), count)


def imported_torch() -> Any:
    """PyTorch if the program uses it, as torchvision's transforms do; otherwise None."""
    torch = sys.modules.get("torch")
    # A program may also call plait by that name.
    return torch if getattr(torch, "__name__", None) == "torch" else None


class Generators(NamedTuple):
    """plait's default generator, some others, and perhaps those of Python, NumPy and PyTorch."""

    others: Sequence[_C.Generator] = ()
    includes_foreign: bool = True

    def seed(self, *position: int | str) -> None:
        """Each library gets a seed of its own, since Python and NumPy share an algorithm."""
        digest = hashlib.shake_128(repr(position).encode()).digest(4 * 8)
        for_python, for_numpy, for_plait, for_torch = np.frombuffer(digest, "<u8").tolist()
        for generator in self._ours():
            generator.manual_seed(for_plait)
        if self.includes_foreign:
            random.seed(for_python)
            np.random.seed(divmod(for_numpy, 2**32))
            if torch := imported_torch():
                torch.default_generator.manual_seed(for_torch)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Puts their states back afterwards, so that the program's own draws go on as before."""
        with contextlib.ExitStack() as undo:
            for generator in self._ours():
                # Setting a state would make this rank alone ask for rank 0's seed again.
                kept = _C.Generator()
                generator._swap(kept)
                undo.callback(generator._swap, kept)
            if self.includes_foreign:
                undo.callback(random.setstate, random.getstate())
                undo.callback(np.random.set_state, np.random.get_state(legacy=False))
                if torch := imported_torch():
                    undo.callback(torch.set_rng_state, torch.get_rng_state())
            yield

    def _ours(self) -> list[_C.Generator]:
        return [_C.default_generator(), *self.others]
