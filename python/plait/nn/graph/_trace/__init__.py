"""Runs a graph's `build` for the compiler, and notes what it reads and changes."""
