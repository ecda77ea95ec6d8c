"""The router's links to its workers, and what it knows of each."""
