"""Records PyTorch's results: `make peers`, then `.peers/bin/python tests/oracle/record.py`."""

import functools
import json
import lzma
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import torch
import torch.utils.checkpoint

from oracle.public_functions import NOT_IN_PYTORCH
from oracle.recording import DIGITS, FILE, GROUPS, elements_of, fractions_up_to, observe, plain
from support.observations import NO_DERIVATIVE, NO_KERNEL


def rounded(value):
    if isinstance(value, list):
        return [rounded(each) for each in value]
    if not isinstance(value, dict):
        return value
    data, digits = value["data"].tolist(), DIGITS.get(value["dtype"])
    return value | {"data": [float(f"{x:.{digits}g}") for x in data] if digits else data}


def distribution(tensor):
    """The distribution function at its own twentieths."""
    points = np.unique(np.quantile(elements_of(tensor), np.linspace(0, 1, 21), method="lower"))
    return {"points": points.tolist(), "fractions": fractions_up_to(points, tensor).tolist()}


def outcome(group, case, dtype, **options):
    """None if PyTorch has no kernel for the dtype, where plait is free to have one."""
    try:
        results = observe(torch, group, case, dtype, **options)
    except Exception as error:
        if not options and NO_DERIVATIVE.search(str(error)):
            return outcome(group, case, dtype, with_grad=False)
        is_refusal = group is GROUPS["refusals"]
        if NO_KERNEL.search(str(error)) and not is_refusal:
            return None
        if not is_refusal and len(group.dtypes) == 1:
            raise
        kind = RuntimeError if "not implemented for" in str(error) else type(error)
        return {"raises": next(k for k in kind.__mro__ if k.__module__ == "builtins").__name__}
    if group.is_random:
        return {"distributions": [distribution(each) for each in results]}
    return {"results": rounded(plain(torch, results)), "options": options}


def main():
    found = [
        name
        for name in NOT_IN_PYTORCH
        if functools.reduce(lambda at, key: getattr(at, key, None), name.split("."), torch)
    ]
    assert not found, f"PyTorch has {found}, which public_functions.py says that it lacks"
    groups = {
        name: {case: [outcome(group, case, t) for t in group.dtypes] for case in group.cases}
        for name, group in GROUPS.items()
    }
    text = json.dumps({"version": torch.__version__, "groups": groups}, separators=(",", ":"))
    FILE.write_bytes(lzma.compress(text.encode(), preset=9 | lzma.PRESET_EXTREME))
    print(f"{sum(map(len, groups.values()))} cases, {FILE.stat().st_size} bytes")


if __name__ == "__main__":
    main()
