"""Writing the grammars that hold a model to a schema or a format."""
