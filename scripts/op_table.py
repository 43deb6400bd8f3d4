"""The reference's page of primitives, from the registry of ops. `make docs` puts it in the site."""

from collections import defaultdict

from plait import _C

HEADER = """# Primitives

plait's functions are made of these ops, which can also be called by name, as in `flow.ops.exp2(x)`.
[Ops and their rules](../ops.md) explains the notation.

| Ops | Rule | Stays partial | Notes |
|---|---|---|---|
"""
EVERY_INPUT = 0xFF


def partial_inputs(op: _C.Op) -> str:
    if op.linear == EVERY_INPUT:
        return "yes"
    inputs = [str(index) for index in range(8) if op.linear >> index & 1]
    return f"in input {' and '.join(inputs)}" if inputs else ""


def page() -> str:
    alike: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for op in _C.all_ops():
        notes = filter(None, ["a view" if op.is_view else "", op.note])
        alike[f"`{op.rule}`", partial_inputs(op), "; ".join(notes)].append(f"`{op.name}`")
    rows = (f"| {' '.join(names)} | {' | '.join(facts)} |\n" for facts, names in alike.items())
    return HEADER + "".join(rows)


if __name__ == "__main__":
    print(page(), end="")
