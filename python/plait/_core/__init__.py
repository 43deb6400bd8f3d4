"""What all other layers build on: dtypes, placements, pytrees, and the modes of a thread."""
