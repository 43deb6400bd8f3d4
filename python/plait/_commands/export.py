"""`plait export`: a checkpoint's tensors as one safetensors file."""

import argparse

from plait._commands import _output
from plait.checkpoint import export
from plait.nn.graph._report.outline import counted


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "plait export", description="Writes a checkpoint's tensors whole, as one safetensors file."
    )
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="the checkpoint's folder")
    parser.add_argument("out", metavar="OUT", help="the file to write")
    parser.add_argument(
        "--key", help="only the tensors under this key, and without it in the names"
    )
    args = parser.parse_args(arguments)
    with _output.errors_in_one_line("export"):
        names = export(args.checkpoint, args.out, key=args.key)
    _output.show(f"wrote {counted(len(names), 'tensor')} to {args.out}")
