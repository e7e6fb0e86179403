"""The Cython wrappers of the C library. They are the parts of one extension module."""

from cfund._native._cfund_core import *  # noqa: F403
