"""Tokenway's own engine, whose answers do not depend on the batch."""
