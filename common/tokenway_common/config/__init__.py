"""Configuration, which flows one way: read, merge, validate, and then a frozen object.

Imports point one way too: `loading` -> `ray` -> `deployment` -> `engine` -> `reading`.
"""
