"""This rank's part in its job: joining and leaving it, and sharing values and errors."""
