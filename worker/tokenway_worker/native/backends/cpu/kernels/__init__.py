"""The compiled code that runs a step."""
