"""The Python side of the CPU backend: memory, threads and the step's table."""
