"""Rewrites of operations that leave their results as they are, and save time."""
