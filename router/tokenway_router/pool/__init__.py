"""The router's connections to its workers."""
