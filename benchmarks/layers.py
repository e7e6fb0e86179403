"""The layers that no other suite times, beside PyTorch's, in both memory layouts."""

import argparse
import copy
import itertools
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Table, check, first, laid_out, race
from cfund import nn

# A layer's name, its arguments, the shape of its input, and the dtype if that is not float32.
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
    ("MaxPool2d", (2,), (1, 3, 480, 640)),
    ("Linear", (64, 64), (1, 64)),
    ("Linear", (2048, 1000), (1, 2048)),
    ("Linear", (5408, 10), (64, 5408)),
    ("Linear", (128, 1), (4096, 128)),
    ("Linear", (256, 20_000), (32, 256)),
    ("Linear", (256, 1024), (8, 100, 256)),
    ("Linear", (512, 512), (128, 512), "float64"),
    ("Embedding", (100, 32), (1, 20)),
    ("Embedding", (20_000, 128), (64, 200)),
    ("ConvTranspose1d", (128, 64, 16, 8, 4), (1, 128, 200)),
    ("ConvTranspose2d", (128, 64, 4, 2, 1), (16, 128, 8, 8)),
    ("ConvTranspose2d", (64, 3, 4, 2, 1), (16, 64, 32, 32)),
    ("ConvTranspose3d", (64, 32, 2, 2), (1, 64, 16, 16, 16)),
    ("Conv1d", (16, 16, 7, 1, 3, 1, 1, True, "replicate"), (1, 16, 256)),
    ("Conv2d", (32, 32, 3, 1, 1, 1, 1, True, "reflect"), (4, 32, 64, 64)),
    ("GELU", (), (128, 1024), "float64"),
    ("Softmax", (1,), (256, 1000), "float64"),
    ("MaxPool2d", (2,), (16, 32, 28, 28), "float64"),
    ("BatchNorm2d", (32,), (16, 32, 28, 28), "float64"),
    ("MLP", (4, 64, 64, 2), (1, 4)),
    ("MLP", (784, 256, 128, 10), (64, 784)),
    ("MLP", (2, 50, 50, 1), (2000, 2), "float64"),
    ("GroupNorm", (8, 64), (8, 64, 32, 32)),
    ("GroupNorm", (1, 128), (4, 128, 1000)),
    ("InstanceNorm2d", (32, 1e-5, 0.1, True), (4, 32, 64, 64)),
    ("RMSNorm", (256,), (32, 100, 256)),
    ("PReLU", (), (4, 128, 1000)),
    ("PReLU", (64,), (8, 64, 28, 28)),
    ("Mish", (), (8, 64, 28, 28)),
    ("GLU", (1,), (8, 128, 500)),
    ("Upsample", (None, 2, "bilinear"), (4, 64, 32, 32)),
    ("PixelShuffle", (2,), (4, 64, 32, 32)),
    ("ZeroPad2d", (1,), (8, 64, 32, 32)),
    ("ReflectionPad2d", (3,), (4, 32, 64, 64)),
    ("LSTMCell", (64, 128), (1, 64)),
    ("LSTMCell", (128, 256), (32, 128)),
    ("GRUCell", (128, 256), (32, 128)),
    ("CTC", (20,), (100, 32, 40)),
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
    ("AvgPool1d", (25, 1, 12), (1, 2, 30_000)),
    ("MaxPool2d", (3, 1, 1), (1, 1, 300, 411)),
    ("Upsample", (None, 2), (1, 3, 150, 200)),
    ("Linear", (777, 333), (3, 777)),
    ("Linear", (13, 200), (1500, 13)),
    ("Linear", (1536, 2), (17, 1536)),
    ("Linear", (384, 30_522), (1, 384)),
    ("Linear", (196, 384), (5, 77, 196)),
    ("Linear", (300, 7), (500, 300), "float64"),
    ("Embedding", (70, 10), (128, 500)),
    ("Embedding", (30_522, 384), (4, 77)),
    ("ConvTranspose1d", (96, 1, 20, 10), (2, 96, 999)),
    ("ConvTranspose2d", (72, 36, 3, 2, 1, 1), (2, 72, 29, 29)),
    ("ConvTranspose2d", (21, 21, 16, 8, 4, 0, 21), (1, 21, 28, 28)),
    ("ConvTranspose3d", (24, 12, 3, 2, 1, 1), (2, 24, 9, 12, 12), "float64"),
    ("Conv2d", (3, 24, 7, 1, 3, 1, 1, True, "reflect"), (1, 3, 150, 200)),
    ("Conv3d", (6, 12, 3, 1, 1, 1, 1, True, "circular"), (2, 6, 20, 20, 20)),
    ("Tanh", (), (333, 77), "float64"),
    ("LayerNorm", (50,), (999, 50), "float64"),
    ("MLP", (29, 100, 40, 1), (200, 29)),
    ("MLP", (376, 256, 256, 17), (1, 376), "float64"),
    ("GroupNorm", (4, 36), (3, 36, 45, 45)),
    ("InstanceNorm1d", (80,), (6, 80, 333)),
    ("RMSNorm", (96,), (7, 211, 96)),
    ("PReLU", (24,), (2, 24, 75, 75)),
    ("Mish", (), (300, 411)),
    ("GLU", (), (9, 77, 392)),
    ("Upsample", (None, 4, "linear"), (3, 40, 700)),
    ("Upsample", (None, 2, "trilinear", True), (1, 12, 10, 18, 18)),
    ("ReplicationPad1d", (7,), (5, 48, 900)),
    ("RNNCell", (30, 70), (11, 30)),
    ("CTC", (45,), (333, 6, 29)),
]

WEIGHTED = "Linear|Embedding|Conv|Norm|PReLU|Cell"  # The names of layers that have a dtype.
BY_ROWS = ("Linear", "LayerNorm", "RMSNorm", "CTC")  # These have no axis of channels.

Calls = dict[str, Callable[[], object]]


def ctc(library: ModuleType, count: int) -> Any:
    """Return a layer that gives each record's loss, for texts of `count` labels."""

    class CTC(library.Module):
        def forward(self, x: Any) -> Any:
            steps, batch, classes = x.shape
            labels = np.arange(batch * count).reshape(batch, -1) * 7 % (classes - 1) + 1
            labels = labels if library is nn else torch.from_numpy(labels)
            log_probs = library.functional.log_softmax(x, 2)
            lengths = [steps] * batch, [count] * batch
            return library.functional.ctc_loss(log_probs, labels, *lengths, reduction="none")

    return CTC()


def build(library: ModuleType, name: str, arguments: tuple, dtype: object) -> Any:
    """Return a layer of `nn` or `torch.nn`. The arguments of an "MLP" are its widths."""
    if name == "MLP":
        linears = [build(library, "Linear", pair, dtype) for pair in itertools.pairwise(arguments)]
        layers = [layer for linear in linears for layer in (linear, library.ReLU())]
        return library.Sequential(*layers[:-1])
    if name == "CTC":
        return ctc(library, *arguments)
    kind = getattr(library, name)
    return kind(*arguments, dtype=dtype) if re.search(WEIGHTED, name) else kind(*arguments)


def contenders(
    name: str, arguments: tuple, shape: tuple, dtype: str, last: bool
) -> tuple[Calls, Calls]:
    """Return the inference and the training calls, once their results agree."""
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    ours = build(nn, name, arguments, dtype)
    learning = build(torch.nn, name, arguments, getattr(torch, dtype))
    ours.load_state_dict({key: value.numpy() for key, value in learning.state_dict().items()})
    if last and len(shape) > 3 and "Conv" in name:
        learning.to(
            memory_format=torch.channels_last if len(shape) == 4 else torch.channels_last_3d
        )
    fixed = copy.deepcopy(learning).eval()
    if name == "Embedding":
        x = rng.integers(arguments[0], size=shape)
    else:
        # Inside a model, a layer's input is the read-only output of another, which needs no copy.
        x = nn.LeakyReLU(1).vjp(laid_out(rng.standard_normal(shape, dtype), last))[0]
    dy = laid_out(rng.standard_normal(first(ours(x)).shape, dtype), last)
    plain, their_dy = torch.tensor(x), torch.tensor(dy)
    tracked = torch.tensor(x, requires_grad=name != "Embedding")
    sources = [source for source in (tracked, *learning.parameters()) if source.requires_grad]

    inference = {"cfund": lambda: ours(x), "PyTorch": lambda: fixed(plain)}
    training = {
        "cfund": lambda: ours.vjp(x)[1](dy),
        "PyTorch": lambda: torch.autograd.grad(first(learning(tracked)), sources, their_dy),
    }
    if name != "Dropout":
        check(name, first(ours(x)), first(fixed(plain)).detach(), 1e-4)
        dx, grads = training["cfund"]()
        check(
            name,
            grads["weight"] if dx is None else dx,
            training["PyTorch"]()[0],
            1e-3 if name == "CTC" else 1e-4,
        )
    return inference, training


def rows(unseen: bool) -> dict[str, tuple]:
    """Return the arguments of `contenders`, by the label of their row."""
    found = {}
    for name, arguments, shape, *double in UNSEEN if unseen else WORKLOADS:
        has_channels = len(shape) > 2 and shape[1] > 1 and name not in BY_ROWS
        for last in [False, True] if has_channels else [False]:
            label = f"{name}({', '.join(map(str, arguments))}) {'×'.join(map(str, shape))}"
            label = ", ".join([label, *double, *["channels last"] * last])
            found[label] = (name, arguments, shape, *(double or ["float32"]), last)
    return found


def run(options: argparse.Namespace) -> list[Table]:
    chosen = {
        label: contenders(*row)
        for label, row in rows(options.unseen).items()
        if re.search(options.rows, label)
    }
    tables = []
    for training, title in enumerate(["Layers: inference", "Layers: training"]):
        table = Table(title)
        for label, calls in chosen.items():
            if training or not label.startswith("Dropout"):
                with torch.inference_mode(not training):
                    times = race(calls[training], seconds=0.02)
                table.add(label, times.pop("cfund"), times)
        tables.append(table.close())
    return tables
