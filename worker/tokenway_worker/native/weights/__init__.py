"""Reading a checkpoint's parameters."""
