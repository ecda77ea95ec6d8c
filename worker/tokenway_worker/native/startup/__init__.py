"""From a model's name and options to an engine that is ready to serve."""
