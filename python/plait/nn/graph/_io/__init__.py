"""A graph's state dict, and its saved plans."""
