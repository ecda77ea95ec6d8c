"""What runs the kernels: a GPU, or Triton's interpreter in its place."""
