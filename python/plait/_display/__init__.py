"""Tensors and their layouts as text and as HTML."""
