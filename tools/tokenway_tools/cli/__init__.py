"""The `tokenway` command: its flags, and one module for each subcommand."""
