"""Convolution and correlation of signals, images and volumes.

`functions` turns a call into a `job.Job`. `integers` and `floats` choose the method and keep the
result right under either. The job itself runs the direct method, and `overlap_save` the FFT.
"""
