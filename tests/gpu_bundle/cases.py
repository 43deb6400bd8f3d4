"""How a script of checks tells jobs.py what it has done."""

from __future__ import annotations

import argparse
import itertools
import os
import traceback
from collections.abc import Callable, Iterable

import numpy as np
from jobs import say

import plait as flow

# A name, and a check that returns how many comparisons it made.
Case = tuple[str, Callable[[], int]]


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser()
    flags.add_argument("--small", action="store_true", help="sizes for a rehearsal")
    flags.add_argument("--share", nargs=2, type=int, default=(0, 1), metavar=("FIRST", "STEP"))
    flags.add_argument("--skip", type=int, default=0, help="cases that an earlier process began")
    return flags


def _can_go_on() -> bool:
    """Ranks may now be out of step, and after a kernel's fault every call on the GPU fails."""
    try:
        return flow.env.get_world_size() == 1 and flow.ones(2, device="cuda").sum().item() == 2
    except Exception:
        return False


def run(cases: Iterable[Case], flags: argparse.Namespace) -> None:
    first, step = flags.share
    speaks = flow.env.get_rank() == 0
    flow.cuda.synchronize()
    for index, (name, check) in enumerate(itertools.islice(cases, first, None, step)):
        if index < flags.skip:
            continue
        if speaks:
            say(started=name, index=index)
        try:
            with np.errstate(all="ignore"):
                count = check()
            flow.comm.barrier()
        except Exception as error:
            say(failed=name, reason="".join(traceback.format_exception_only(error)).strip())
            traceback.print_exc()
            if not _can_go_on():
                os._exit(1)
        else:
            if speaks:
                say(passed=count)
    if speaks:
        say(done=True)
