"""Prints all that pyproject.toml requires, to be installed before the project is built."""

import tomllib
from pathlib import Path

config = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
project = config["project"]
extras = project["optional-dependencies"].values()
for group in (config["build-system"]["requires"], project["dependencies"], *extras):
    print(*group, sep="\n")
