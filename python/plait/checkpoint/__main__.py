"""`plait export`, which the launcher runs as `python -m plait.checkpoint`."""

import argparse
import sys

from plait.checkpoint import export


def main() -> None:
    parser = argparse.ArgumentParser(
        "plait export", description="Writes a checkpoint's tensors whole, as one safetensors file."
    )
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="the checkpoint's folder")
    parser.add_argument("out", metavar="OUT", help="the file to write")
    parser.add_argument(
        "--key", help="only the tensors under this key, and without it in the names"
    )
    args = parser.parse_args()
    try:
        names = export(args.checkpoint, args.out, key=args.key)
    except OSError as error:
        sys.exit(f"plait export: {error.filename}: {error.strerror}")
    except ValueError as error:
        sys.exit(f"plait export: {error}")
    print(f"wrote {len(names)} tensor{'s' * (len(names) != 1)} to {args.out}")


if __name__ == "__main__":
    main()
