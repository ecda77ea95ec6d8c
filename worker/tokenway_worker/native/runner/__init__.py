"""Launching a planned step on a backend, and committing its result."""
