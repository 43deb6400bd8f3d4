"""A compile and other threads leave each other alone."""

import os
import threading
import time
import warnings

import pytest

import plait as flow
from plait import nn
from plait.nn.graph._runtime import threads
from support.graph_training import Forward


def test_a_compile_changes_no_other_threads_answer():
    flow.manual_seed(0)
    shared, own, x = nn.Linear(3, 3), nn.Linear(3, 3), flow.ones(1, 3)
    base, sharer = Forward(shared), Forward(own)
    base.enable_shared()
    base(x)
    sharer.share_from(base)
    expected, wrong, done = own(x).tolist(), [], threading.Event()

    def work():
        while not done.is_set():
            shared.zero_grad()
            shared(x).sum().backward()
            if own(x).tolist() != expected or shared.bias.grad.tolist() != [1, 1, 1]:
                wrong.append(1)

    thread = threading.Thread(target=work)
    thread.start()
    with warnings.catch_warnings(action="ignore"):
        for count in range(2, 150):
            sharer(flow.ones(count, 3))
    was_running = thread.is_alive()
    done.set()
    thread.join()
    assert was_running and not wrong


def test_a_build_that_waits_for_a_thread_or_a_fork_does_not_hang():
    inner, model, found = nn.Graph.trace(lambda x: x * 2), nn.Linear(1, 1), []

    def work():
        found.append(inner(flow.ones(1)).item())
        with pytest.raises(RuntimeError, match="seems to wait for another thread"):
            model(flow.ones(1))
        if (child := os.fork()) == 0:
            os._exit(int(inner(flow.ones(1)).item()))
        found.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    def build(x):
        y = model(x)
        (thread := threading.Thread(target=work)).start()
        thread.join()
        return y

    nn.Graph.trace(build)(flow.ones(1))
    assert found == [2, 2]


def in_a_thread(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


def test_a_slow_build_is_waited_for(monkeypatch):
    monkeypatch.setattr(threads, "_PATIENCE_IN_THREADING_SECONDS", 0.05)
    model, x, found = nn.Linear(1, 1), flow.ones(1), []
    thread = threading.Thread(target=lambda: found.append(model(flow.ones(1)).item()))

    def build(x):
        y = model(x)
        thread.start()
        time.sleep(0.3)
        return y

    result = nn.Graph.trace(lambda x: build(x))(x)
    thread.join()
    assert found == [result.item()]


def test_what_another_thread_changes_during_a_compile_is_its_own():
    model, factor = nn.Identity(), 1
    model.options = {"k": 1}

    def change():
        nonlocal factor
        model.options["served"], factor = True, 2

    def build(x):
        y = x * factor * model.options["k"]
        in_a_thread(change)
        return y

    graph = nn.Graph.trace(build)
    assert graph(flow.ones(1)).item() == 1
    assert model.options == {"k": 1, "served": True}
    factor = 3
    assert graph(flow.ones(1)).item() == 3


def test_a_run_time_float_is_a_plain_one_to_other_threads():
    def look():
        found.append((type(heat * 2), heat > 1, (flow.ones(1) * heat).item()))

    def build(x):
        in_a_thread(look)
        return x * heat

    graph, found = nn.Graph.trace(build), []
    for heat in (1.5, 2.5, 0.5):
        assert graph(flow.ones(1)).item() == heat
    assert found == [(float, True, 1.5), (float, True, 2.5)]
