"""Interpreters that follow the time axis, so that neither padding nor chunks change a result.

They read the roles in each operation's `axes`, and emit ordinary operations.
"""
