"""What the examples share: flags, text, model folders and reporting."""
