"""Attention straight from the pages of the KV pool."""
