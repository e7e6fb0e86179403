"""Convolution and correlation of signals, images and volumes.

`arguments` turns a call into a `job.Job`, and `methods` chooses how to run it. The job itself runs
the direct method, and `overlap_save` the FFT. `floats`, `magnitudes` and `tails` keep the FFT's
result right on values that are not finite, are huge, or are tiny beside the rest.
"""
