"""Names that a package imports on first use, which keeps `import plait` quick."""

import sys
from importlib import import_module


def offer(package: str, modules: list[str], members: dict[str, str]) -> None:
    """Gives `package` its sub-`modules`, and each of `members` from the sub-module named for it."""
    known = vars(sys.modules[package])

    def names() -> list[str]:
        return sorted({*known, *modules, *members})

    def find(name: str) -> object:
        if name == "__all__":  # Or `import *` would miss those that nobody has used yet.
            return [each for each in names() if not each.startswith("_")]
        if name in modules:
            return import_module(f"{package}.{name}")
        if name in members:
            known[name] = getattr(import_module(f"{package}.{members[name]}"), name)
            return known[name]
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    known.update(__getattr__=find, __dir__=names)
