"""Runs tests on "cuda": on the doubles in tests/cuda/doubles, or with PLAIT_TEST_GPU=1 on a GPU."""

import contextlib
import ctypes
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

import plait as flow

TESTS = Path(__file__).parents[1]
_BUILD = TESTS.parent / "build" / "tests" / "cuda"
DOUBLE = _BUILD / "libplait_cuda_on_host.so"
IS_REAL = os.environ.get("PLAIT_TEST_GPU") == "1"

ON_DOUBLE = {"PLAIT_CUDA_PLUGIN": str(DOUBLE)}
ON_GPU = {} if IS_REAL else ON_DOUBLE
# CMake makes the folder wherever it finds the toolkit, so a plug-in that is not built is a failure.
needs_double = pytest.mark.skipif(not _BUILD.is_dir(), reason="the CUDA toolkit was not found")
needs_gpu = pytest.mark.skipif(
    not (IS_REAL or _BUILD.is_dir()), reason="the CUDA toolkit was not found"
)


def count(name):
    """How often the double has seen something; runtime.h lists the names."""
    function = ctypes.CDLL(str(DOUBLE)).plait_double_count
    function.restype = ctypes.c_int64
    return function(name.encode())


@contextlib.contextmanager
def counting(*names):
    """Gives a dict that, after the block, has how often each happened in it."""
    counts = {name: -count(name) for name in names}
    yield counts
    for name in names:
        counts[name] += count(name)


@contextlib.contextmanager
def held():
    """The double starts no work in the block, so any wait for the GPU there would never end."""
    library = ctypes.CDLL(str(DOUBLE))
    library.plait_double_hold(1)
    try:
        yield
    finally:
        library.plait_double_hold(0)


@contextlib.contextmanager
def by_default():
    flow.set_default_device("cuda")
    try:
        yield
    finally:
        flow.set_default_device(None)


def on_cuda(path, **replacements):
    """The names of a file of tests, read with "cuda" for "cpu", and some of them replaced."""
    file = TESTS / path
    scope = {"__name__": file.stem, "__file__": str(file)}
    exec(compile(file.read_text().replace('"cpu"', '"cuda"'), file, "exec"), scope)
    scope.update(replacements)
    return SimpleNamespace(**scope)
