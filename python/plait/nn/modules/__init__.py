"""The modules of `plait.nn`, a family a file."""
