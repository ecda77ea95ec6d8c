"""Deciding which tokens each step computes, and who holds which KV block."""
