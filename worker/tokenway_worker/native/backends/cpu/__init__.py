"""The CPU backend: kernels compiled by numba for the processor at hand."""
