"""Datasets for the loader's tests. They are in a module so that a spawned worker finds them."""

import os
import random
import signal
import time

import numpy as np

import plait as flow
from plait.utils import data


class Numbers(data.Dataset):
    """Sample i is i, after `trouble(i)`. It notes what this process has read."""

    def __init__(self, count, trouble=None):
        self.count, self.trouble, self.seen = count, trouble, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.seen.append(index)
        if self.trouble:
            self.trouble(index)
        return index


class Noisy(Numbers):
    """Each sample draws from three libraries' generators."""

    def __getitem__(self, index):
        return np.array([index, random.random(), np.random.rand(), flow.rand(()).item()])


class Stream(data.IterableDataset):
    """The numbers below `count`, dealt out to the workers."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        info = data.get_worker_info()
        return iter(range(info.id, self.count, info.num_workers) if info else range(self.count))


def at(index, action):
    return lambda each: action() if each == index else None


def fail(error):
    def action():
        raise error

    return action


def be_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def lists(loader):
    return [batch.tolist() for batch in loader]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
