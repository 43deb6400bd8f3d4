"""Writes the table at the end of docs/ops.md again, from the registry of ops."""

from collections import defaultdict
from pathlib import Path

from plait import _C

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"
HEADER = "| Ops | Rule | Stays partial | Notes |\n|---|---|---|---|\n"
EVERY_INPUT = 0xFF


def partial_inputs(op: _C.Op) -> str:
    if op.linear == EVERY_INPUT:
        return "yes"
    inputs = [str(index) for index in range(8) if op.linear >> index & 1]
    return f"in input {' and '.join(inputs)}" if inputs else ""


def updated_page() -> str:
    alike: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for op in _C.all_ops():
        notes = filter(None, ["a view" if op.is_view else "", op.note])
        alike[f"`{op.rule}`", partial_inputs(op), "; ".join(notes)].append(f"`{op.name}`")
    rows = (f"| {' '.join(names)} | {' | '.join(facts)} |\n" for facts, names in alike.items())
    return PAGE.read_text().partition(HEADER)[0] + HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(updated_page())
