"""Pooling, normalisation and elementwise layers beside PyTorch's, in both memory layouts."""

import argparse
import re
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.harness import Table, check, race
from cfund import nn

# A layer's name, its arguments, and the shape of its input.
WORKLOADS = [
    ("ReLU", (), (1, 16, 8, 8)),
    ("ReLU", (), (64, 32, 28, 28)),
    ("GELU", (), (8, 96, 28, 28)),
    ("SiLU", (), (8, 96, 28, 28)),
    ("Softmax", (1,), (64, 10)),
    ("Softmax", (1,), (256, 1000)),
    ("LogSoftmax", (1,), (4, 21, 64, 64)),
    ("Dropout", (0.3,), (32, 64, 16, 16)),
    ("MaxPool2d", (2,), (1, 16, 8, 8)),
    ("MaxPool2d", (2,), (64, 32, 28, 28)),
    ("MaxPool2d", (3, 2, 1), (1, 64, 112, 112)),
    ("MaxPool1d", (4,), (32, 64, 1000)),
    ("MaxPool3d", (2,), (2, 32, 32, 32, 32)),
    ("AvgPool2d", (2,), (8, 128, 28, 28)),
    ("AdaptiveAvgPool2d", (1,), (8, 512, 7, 7)),
    ("Upsample", (None, 2), (4, 64, 32, 32)),
    ("BatchNorm2d", (16,), (2, 16, 8, 8)),
    ("BatchNorm2d", (64,), (8, 64, 56, 56)),
    ("BatchNorm2d", (512,), (8, 512, 7, 7)),
    ("BatchNorm1d", (256,), (128, 256)),
    ("LayerNorm", (256,), (32, 100, 256)),
    ("Softmax", (1,), (2, 2, 200, 300)),
    ("MaxPool1d", (3, 2, 1), (1, 1, 100_000)),
]
UNSEEN = [
    ("Hardswish", (), (5, 88, 29, 29)),
    ("LeakyReLU", (0.1,), (1, 129, 52, 52)),
    ("Sigmoid", (), (77, 333)),
    ("LogSoftmax", (1,), (700, 8000)),
    ("Softmax", (1,), (2, 19, 97, 129)),
    ("Dropout", (0.5,), (16, 25, 499)),
    ("MaxPool2d", (3, 2, 0, 1, False, True), (3, 48, 71, 71)),
    ("MaxPool2d", (9, 1, 4), (1, 196, 19, 19)),
    ("MaxPool1d", (3, 3), (8, 12, 5000)),
    ("AvgPool2d", (3, 2, 1), (4, 44, 33, 33)),
    ("AvgPool3d", (2,), (1, 20, 16, 28, 28)),
    ("AdaptiveAvgPool2d", (7,), (2, 320, 10, 15)),
    ("Upsample", (None, 2), (2, 40, 45, 60)),
    ("BatchNorm2d", (72,), (12, 72, 19, 19)),
    ("BatchNorm3d", (10,), (2, 10, 12, 30, 30)),
    ("LayerNorm", (196,), (9, 77, 196)),
]

Calls = dict[str, Callable[[], object]]


def laid_out(array: np.ndarray, last: bool) -> np.ndarray:
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1) if last else array


def contenders(name: str, arguments: tuple, shape: tuple, last: bool) -> tuple[Calls, Calls]:
    """Return the inference and the training calls, once their results agree."""
    rng = np.random.default_rng(0)
    ours = getattr(nn, name)(*arguments)
    fixed, learning = (getattr(torch.nn, name)(*arguments).train(mode) for mode in (False, True))
    # Inside a model, a layer's input is the read-only output of another, which needs no copy.
    x = nn.LeakyReLU(1).vjp(laid_out(rng.standard_normal(shape, np.float32), last))[0]
    dy = laid_out(rng.standard_normal(ours(x).shape, np.float32), last)
    plain, tracked, their_dy = (
        torch.tensor(x),
        torch.tensor(x, requires_grad=True),
        torch.tensor(dy),
    )
    sources = [tracked, *learning.parameters()]

    inference = {"cfund": lambda: ours(x), "PyTorch": lambda: fixed(plain)}
    training = {
        "cfund": lambda: ours.vjp(x)[1](dy),
        "PyTorch": lambda: torch.autograd.grad(learning(tracked), sources, their_dy),
    }
    if name != "Dropout":
        check(name, ours(x), fixed(plain).detach(), 1e-4)
        check(name, training["cfund"]()[0], training["PyTorch"]()[0], 1e-4)
    return inference, training


def run(options: argparse.Namespace) -> list[Table]:
    rows = {}
    for name, arguments, shape in UNSEEN if options.unseen else WORKLOADS:
        for last in [False, True] if len(shape) > 2 and shape[-1:] != arguments else [False]:
            label = f"{name}({', '.join(map(str, arguments))}) {'×'.join(map(str, shape))}"
            label += ", channels last" * last
            if re.search(options.rows, label):
                rows[label] = contenders(name, arguments, shape, last)

    tables = []
    for training, title in enumerate(["Layers: inference", "Layers: training"]):
        table = Table(title)
        for label, calls in rows.items():
            if training or not label.startswith("Dropout"):
                with torch.inference_mode(not training):
                    times = race(calls[training], seconds=0.02)
                table.add(label, times.pop("cfund"), times)
        tables.append(table.close())
    return tables
