"""What saving and loading have in common, whatever the file's format."""
