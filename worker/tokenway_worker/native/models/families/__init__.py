"""One small file for each family of models, which reads a `config.json` into a `ModelSpec`."""
