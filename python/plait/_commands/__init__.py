"""The subcommands that the `plait` command hands over to Python."""
