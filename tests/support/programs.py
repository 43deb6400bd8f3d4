"""Seeded programs of 10 to 20 ops, with views and in-place writes."""

import math
import random

import numpy as np

import plait as flow
from support.spread import sbps_for, short_fractions, spread


class Program:
    """Draws each step from the shapes so far, which are the same for local and global tensors."""

    def __init__(self, seed, placement=None, framework=flow):
        self.framework = framework
        self.draw = random.Random(seed)
        self.layout_draw = random.Random(seed)
        self.values = np.random.default_rng(seed)
        self.placement = placement
        self.leaves = []
        self.pool = [self.leaf((self.draw.randint(1, 6), self.draw.randint(1, 6))) * 1]

    def layout_for(self, ndim):
        return [self.layout_draw.choice(sbps_for(ndim)) for _ in self.placement.ranks.shape]

    def constant(self, array):
        if self.placement is None:
            return self.framework.tensor(array)
        return spread(array, self.placement, self.layout_for(array.ndim))

    def leaf(self, shape):
        self.leaves.append(self.constant(short_fractions(self.values, shape)).requires_grad_())
        return self.leaves[-1]

    def partner(self, x):
        """A copy of a tensor that is alike, since PyTorch's semantics leave overlap undefined."""
        alike = [y for y in self.pool if y.shape == x.shape]
        if self.draw.random() < 0.6:
            return self.draw.choice(alike).clone()
        return self.leaf(x.shape[self.draw.randint(0, x.ndim) :])

    def axis(self, x):
        return self.draw.randrange(x.ndim)

    def span(self, size):
        start = self.draw.randrange(size)
        return slice(start, self.draw.randint(start + 1, size), self.draw.randint(1, 2))

    def subscript(self, x):
        picks = [slice(None), self.draw.randrange, self.span]
        chosen = [self.draw.choice(picks) for _ in x.shape]
        return tuple(p(size) if callable(p) else p for p, size in zip(chosen, x.shape, strict=True))

    def view_step(self, x):
        kind = self.draw.choice(["transpose", "subscript", "reshape", "unsqueeze"])
        if kind == "unsqueeze" or x.ndim == 0:
            return x.unsqueeze(self.draw.randint(0, x.ndim)) if x.ndim < 3 else x.flatten(1)
        if kind == "transpose":
            return x.transpose(self.axis(x), self.axis(x))
        if kind == "subscript":
            return x[self.subscript(x)]
        return x.reshape(self.draw.choice([n for n in range(1, 7) if x.numel() % n == 0]), -1)

    def write_step(self, x):
        kind = self.draw.choice(["add_", "mul_", "scale", "clamp_", "copy_", "fill_", "assign"])
        if kind == "scale":
            x *= -0.5
        elif kind == "clamp_":
            # No sum of short fractions meets these bounds, where rounding would decide.
            x.clamp_(-1 / math.pi, math.e / 2)
        elif kind == "fill_":
            x.fill_(0.25)
        elif kind == "assign":
            where = self.subscript(x)
            x[where] = self.leaf(x[where].shape)
        else:
            getattr(x, kind)(self.partner(x))

    def compute_step(self, x):
        """What autograd saves is a copy, so that later writes are legal."""
        kind = self.draw.choice(
            ["add", "sub", "mul", "tanh", "move", "sum", "softmax", "matmul", "cat", "select"]
        )
        if kind in ("add", "sub"):
            return getattr(x, kind)(self.partner(x))
        if kind == "mul":
            return x.clone() * self.partner(x)
        if kind == "move":
            return (x.to_global(sbp=self.layout_for(x.ndim)) if self.placement else x).clone()
        if kind == "tanh" or x.ndim == 0:
            return x.tanh().clone()
        if kind == "sum":
            return x.sum(self.axis(x), keepdim=self.draw.random() < 0.5)
        if kind == "softmax":
            return x.softmax(self.axis(x)).clone()
        if kind == "matmul":
            return x.clone() @ self.leaf((x.shape[-1], self.draw.randint(1, 5)))
        axis = self.axis(x)
        if kind == "cat" and x.numel() < 60:
            return self.framework.cat([x, x.clone() * 2], axis)
        return x.index_select(axis, self.constant(self.values.integers(x.shape[axis], size=3)))

    def take_steps(self):
        for _ in range(self.draw.randint(10, 20)):
            step = self.draw.choice([self.view_step, self.write_step, self.compute_step])
            x = self.pool[-1] if self.draw.random() < 0.4 else self.draw.choice(self.pool)
            result = step(x)
            if step == self.compute_step:
                # PyTorch keeps an input's strides, which would change what a reshape shares.
                result = result.contiguous()
            if result is not None:
                self.pool.append(result)

    def backward(self):
        weights = [self.constant(short_fractions(self.values, x.shape)) for x in self.pool]
        self.framework.autograd.backward(self.pool, weights)

    def run(self):
        self.take_steps()
        results = [x.detach().numpy().copy() for x in self.pool]
        self.backward()
        return results + [None if x.grad is None else x.grad.numpy() for x in self.leaves]


def assert_same_results(results, expected, seed):
    for ours, theirs in zip(results, expected, strict=True):
        assert (ours is None) == (theirs is None), f"seed {seed}"
        if theirs is not None:
            np.testing.assert_allclose(ours, theirs, 1e-9, 1e-9, err_msg=f"seed {seed}")
