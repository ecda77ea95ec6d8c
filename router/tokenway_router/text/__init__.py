"""All text handling. Workers see only token ids."""
