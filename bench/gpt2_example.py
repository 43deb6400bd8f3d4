"""Times a step of the GPT-2 example, and an empty job, beside PyTorch.

PyTorch's step is data parallel, whatever plait's layout is.
"""

from __future__ import annotations

import argparse

from jobs import Job, medians


def compare(name: str, script: str, repeats: int, figures: list[str] | None = None) -> None:
    """`script` has a place for the name of each side."""
    sides = medians({side: Job(side, script.format(side)) for side in ("plait", "torch")}, repeats)
    for figure in figures or sides["plait"].keys() - {"launch to exit"}:
        ours, theirs = sides["plait"][figure], sides["torch"][figure]
        print(f"| {name} | {figure} | {ours:,.0f} | {theirs:,.0f} | {theirs / ours:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parallel", nargs="*", choices=["dp", "tp", "zero"], default=["dp"])
    parser.add_argument("--repeats", type=int, choices=range(1, 100), default=3, metavar="JOBS")
    args = parser.parse_args()
    print("| Work | Figure | plait | PyTorch | PyTorch / plait |\n|---|---|--:|--:|--:|")
    for layout in args.parallel:
        script = f"finetune_{{}}.py distilbert/distilgpt2 4 128 {layout}"
        compare(f"distilgpt2, {layout}", script, args.repeats)
    compare("An empty job, in ms", "empty_{}.py", args.repeats, ["launch to exit"])


if __name__ == "__main__":
    main()
