"""Causal diagrams: their text, what they imply, and tests of that against a table."""
