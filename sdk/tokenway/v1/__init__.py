"""Code generated from the public protocol."""
