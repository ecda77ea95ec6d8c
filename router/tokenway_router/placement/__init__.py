"""Choosing a worker for a request, and another when that one is lost."""
