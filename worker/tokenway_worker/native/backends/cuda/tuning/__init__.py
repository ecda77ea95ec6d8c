"""Choosing each kernel's form on the user's card: the fastest that gives the plain form's bits."""
