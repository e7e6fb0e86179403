"""Convolution layers beside PyTorch, ONNX Runtime and JAX.

Inference calls a cfund layer, which keeps its weights packed as an ONNX Runtime session does.
Training calls ``conv`` and ``conv_backward``, which pack them every time as a real step must.
Contenders whose name ends in "last" are given channels-last memory.
"""

import math
import os
import re

import jax
import numpy as np
import onnx
import torch

import cfund
from benchmarks import conv_shapes
from benchmarks.harness import Table, check, laid_out, race
from benchmarks.peak import seconds_at_peak
from benchmarks.peers import onnx_call
from cfund import nn


def per_axis(value, layer):
    return list(value) if isinstance(value, tuple) else [value] * (len(layer.w) - 2)


def cfund_call(layer, x, w, bias, dy):
    options = layer.options
    if dy is not None:
        return lambda: (
            cfund.conv(x, w, bias, **options),
            *cfund.conv_backward(dy, x, w, **options),
        )
    kind = getattr(nn, f"Conv{w.ndim - 2}d")
    module = kind(x.shape[1], len(w), w.shape[2:], dtype=w.dtype, **options)
    module.load_state_dict({"weight": w, "bias": bias})
    return lambda: (module(x),)


def torch_call(layer, x, w, bias, dy):
    conv, options = getattr(torch.nn.functional, f"conv{w.ndim - 2}d"), layer.options
    operands = [torch.from_numpy(array).requires_grad_(dy is not None) for array in (x, w, bias)]
    if dy is None:
        return lambda: (conv(*operands, **options),)
    gradient = torch.from_numpy(dy)

    def train():
        y = conv(*operands, **options)
        return y.detach(), *torch.autograd.grad(y, operands, gradient)

    return train


def jax_call(layer, x, w, bias, dy, channels_last):
    axes = "DHW"[5 - w.ndim :]
    numbers = (f"NC{axes}", f"OI{axes}", f"NC{axes}")
    bias = bias.reshape(-1, *[1] * len(axes))
    if channels_last:
        numbers = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
        x, w, bias = np.moveaxis(x, 1, -1), np.moveaxis(w, (0, 1), (-1, -2)), bias.ravel()
        dy = None if dy is None else np.moveaxis(dy, 1, -1)

    def forward(x, w, bias):
        return bias + jax.lax.conv_general_dilated(
            x,
            w,
            per_axis(layer.stride, layer),
            [(pad, pad) for pad in per_axis(layer.padding, layer)],
            rhs_dilation=per_axis(layer.dilation, layer),
            dimension_numbers=numbers,
            feature_group_count=layer.groups,
        )

    def train(x, w, bias, dy):
        y, backward = jax.vjp(forward, x, w, bias)
        return y, backward(dy)

    operands = [jax.numpy.asarray(array) for array in (x, w, bias, dy) if array is not None]
    compiled = jax.jit(forward if dy is None else train)
    return lambda: jax.block_until_ready(compiled(*operands))


def ort_call(layer, x, w, bias):
    node = onnx.helper.make_node(
        "Conv",
        ["x", "w", "bias"],
        ["y"],
        kernel_shape=w.shape[2:],
        strides=per_axis(layer.stride, layer),
        pads=per_axis(layer.padding, layer) * 2,
        dilations=per_axis(layer.dilation, layer),
        group=layer.groups,
    )
    return onnx_call([node], {"x": x}, {"w": w, "bias": bias}, ["y"])


def measure(name, layer, training, only_torch):
    """Return each contender's time, and the direct method's time at the FMA peak."""
    rng = np.random.default_rng(0)
    x, w, bias = (rng.standard_normal(s, layer.dtype) for s in (layer.x, layer.w, layer.w[:1]))
    y_shape = cfund.conv(x, w, **layer.options).shape
    dy = rng.standard_normal(y_shape, layer.dtype) if training else None

    calls = {}
    expected = torch_call(layer, x, w, bias, dy)()
    for suffix, last in (("", False), ("-last", True)):
        its_x, its_dy = laid_out(x, last), laid_out(dy, last) if training else None
        calls[f"cfund{suffix}"] = ours = cfund_call(layer, its_x, w, bias, its_dy)
        for result, reference in zip(ours(), expected, strict=True):
            check(name, result, reference, 1e-4 if layer.dtype == "float32" else 1e-11)
        calls[f"torch{suffix}"] = torch_call(layer, its_x, laid_out(w, last), bias, its_dy)
        if layer.groups == 1 and not only_torch:  # JAX takes seconds over a grouped layer.
            calls[f"jax{suffix}"] = jax_call(layer, x, w, bias, dy, channels_last=last)
    if not training and layer.dtype == "float32" and not only_torch:
        calls["ort"] = ort_call(layer, x, w, bias)

    operations = 2 * math.prod(y_shape) * math.prod(layer.w[1:]) * (3 if training else 1)
    return race(calls, seconds=0.05), seconds_at_peak(operations, layer.dtype)


def run(options):
    jax.config.update("jax_enable_x64", True)
    torch.set_num_threads(options.threads)
    # Only PyTorch can be held to a lesser instruction set.
    only_torch = torch.backends.cpu.get_cpu_capability() == "AVX2" and "CFUND_ISA" in os.environ
    layers = conv_shapes.UNSEEN if options.unseen else conv_shapes.TUNED
    tables = []
    for training, task in ((True, "training"), (False, "inference")):
        results = {
            name: measure(name, layer, training, only_torch)
            for name, layer in layers.items()
            if re.search(options.rows, name) and (layer.train or not training)
        }
        for title, allows in (
            ("each in its best layout", lambda contender: True),
            ("C-ordered arrays", lambda contender: not contender.endswith("-last")),
        ):
            table = Table(f"Convolution, {task}, {title}")
            for name, (times, ideal) in results.items():
                peers = {who: time for who, time in times.items() if allows(who)}
                ours = min(peers.pop("cfund"), peers.pop("cfund-last", math.inf))
                table.add(name, ours, peers, ideal)
            tables.append(table.close())
    return tables
