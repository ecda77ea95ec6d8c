"""Finding and reading a model's files, whichever engine runs it."""
