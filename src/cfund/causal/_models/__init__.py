"""Regressions and learners, and the terms that they are given."""
