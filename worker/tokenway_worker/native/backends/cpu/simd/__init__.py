"""Vectors, tiles and atomics, as LLVM intrinsics for the kernels."""
