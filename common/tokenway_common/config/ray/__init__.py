"""Ray's deployment formats, read without Ray."""
