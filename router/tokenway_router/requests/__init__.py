"""A request's life in the router: a call submits it, and each of its answers is a generation."""
