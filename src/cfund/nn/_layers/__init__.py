"""Layers: each holds its parameters and calls `nn.functional`."""
