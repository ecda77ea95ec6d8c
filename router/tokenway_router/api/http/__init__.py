"""The HTTP server that every dialect shares."""
