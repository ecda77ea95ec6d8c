"""Plain torch: slow, easy to read, and the oracle for the other backends."""
