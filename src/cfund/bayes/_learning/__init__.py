"""Estimating a network from rows: its tables, with or without gaps, and its structure."""
