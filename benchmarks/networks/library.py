"""The few words in which PyTorch and cfund differ, and blocks that many models share."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

import cfund.nn


class Library(NamedTuple):
    nn: ModuleType
    F: ModuleType
    concat: Callable[..., Any]
    stack: Callable[..., Any]
    zeros: Callable[..., Any]  # Takes an array for its dtype, and a shape.
    List: Callable[..., Any]

    def module(self, forward: Callable[..., Any], **parts: Any) -> Any:
        """Return a module with these attributes, whose `forward` takes itself and the input."""
        model = type(forward.__name__, (self.nn.Module,), {"forward": forward})()
        for name, part in parts.items():
            setattr(model, name, self.List(part) if isinstance(part, list) else part)
        return model

    def chain(self, *layers: Any) -> Any:
        """Return a `Sequential` of those of `layers` that are there."""
        return self.nn.Sequential(*[layer for layer in layers if layer is not None])

    def unit(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 1,
        stride: int = 1,
        groups: int = 1,
        activation: str | None = "ReLU",
        rank: int = 2,
    ) -> Any:
        """Return a convolution that keeps the size, a BatchNorm and an activation."""
        conv, norm = (getattr(self.nn, f"{kind}{rank}d") for kind in ("Conv", "BatchNorm"))
        return self.chain(
            conv(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
            norm(outputs),
            activation and getattr(self.nn, activation)(),
        )

    def residual(self, body: Any, shortcut: Any = None, activation: str = "Identity") -> Any:
        def residual(m, x):
            return m.activation(m.body(x) + m.shortcut(x))

        shortcut = self.nn.Identity() if shortcut is None else shortcut
        last = getattr(self.nn, activation)()
        return self.module(residual, body=body, shortcut=shortcut, activation=last)

    def classifier(self, width: int, classes: int, rank: int = 2) -> Any:
        pool = getattr(self.nn, f"AdaptiveAvgPool{rank}d")(1)
        return self.chain(pool, self.nn.Flatten(), self.nn.Linear(width, classes))

    def excitation(self, width: int, narrow: int, inner: str, gate: str, rank: int = 2) -> Any:
        def excitation(m, x):
            return x * m.gains(x)

        nn, conv = self.nn, getattr(self.nn, f"Conv{rank}d")
        layers = conv(width, narrow, 1), getattr(nn, inner)(), conv(narrow, width, 1)
        pool = getattr(nn, f"AdaptiveAvgPool{rank}d")(1)
        return self.module(excitation, gains=self.chain(pool, *layers, getattr(nn, gate)()))


def of_cfund() -> Library:
    def zeros(like, shape):
        return np.zeros(shape, like.dtype)

    return Library(cfund.nn, cfund.nn.functional, np.concatenate, np.stack, zeros, list)


def of_torch() -> Library:
    import torch

    nn = torch.nn
    return Library(nn, nn.functional, torch.cat, torch.stack, torch.Tensor.new_zeros, nn.ModuleList)
