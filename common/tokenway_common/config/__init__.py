"""Configuration, which flows one way: read, merge, validate, and then a frozen object."""
