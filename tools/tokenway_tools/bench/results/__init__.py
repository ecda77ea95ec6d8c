"""Summarising, saving, reading and showing results."""
