"""A good call of each convolution function and each layer, for tests to spoil."""

import inspect

import numpy as np

import cfund
from cfund import nn


def ones(*shape):
    return np.ones(shape, np.float32)


def arguments_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]


def use(layer, x, **options):
    """Run all the passes of a layer."""
    layer(x, **options)
    y, backward = layer.vjp(x, **options)
    backward(y if isinstance(y, tuple) else np.ones_like(y))
    return layer


def use_recurrent(layer, x, **options):
    """Run all the passes of a recurrent layer."""
    (y, state), backward = layer.vjp(x, **options)
    backward(y, state)
    layer(x, **options)
    return layer


def layers():
    """Yield each class, its required arguments, and an input."""
    channels = {"in_channels": 2, "out_channels": 2, "kernel_size": 2}
    ranked = {"Conv": channels, "ConvTranspose": channels, "BatchNorm": {"num_features": 2}}
    ranked |= {name: {"kernel_size": 2} for name in ("MaxPool", "AvgPool")}
    ranked |= {name: {"output_size": 2} for name in ("AdaptiveMaxPool", "AdaptiveAvgPool")}
    ranked |= {"GlobalAvgPool": {}, "Dropout": {}}
    ranked |= {"InstanceNorm": {"num_features": 2}, "ConstantPad": {"padding": 1, "value": 2.0}}
    ranked |= {f"{kind}Pad": {"padding": 1} for kind in ("Zero", "Reflection", "Replication")}
    ranked |= {"CircularPad": {"padding": 1}}
    for name, good in ranked.items():
        for rank in (1, 2, 3):
            yield getattr(nn, f"{name}{rank}d"), good, ones(2, 2, *[4] * rank)
    plain = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.Sigmoid, nn.Tanh, nn.SiLU, nn.GELU)
    plain += (nn.Hardswish, nn.Hardsigmoid, nn.Softplus, nn.Dropout, nn.PReLU, nn.GLU, nn.Mish)
    others = {kind: {} for kind in (*plain, nn.Flatten, nn.Identity, nn.Transpose)}
    others |= {kind: {"dim": 1} for kind in (nn.Softmax, nn.LogSoftmax)}
    others[nn.Linear] = {"in_features": 4, "out_features": 2}
    others[nn.LayerNorm] = {"normalized_shape": 4}
    others[nn.RMSNorm] = {"normalized_shape": 4}
    others[nn.GroupNorm] = {"num_groups": 2, "num_channels": 2}
    others[nn.Unflatten] = {"dim": 1, "unflattened_size": (1, -1)}
    others[nn.Upsample] = {"scale_factor": 2}
    for kind, good in others.items():
        yield kind, good, ones(2, 2, 4)
    yield nn.Upsample, {"size": 3}, ones(2, 2, 4, 4)
    yield nn.Upsample, {"scale_factor": 2, "mode": "bilinear"}, ones(2, 2, 4, 4)
    yield nn.PReLU, {"num_parameters": 2}, ones(2, 2, 4)
    yield nn.InstanceNorm1d, {"num_features": 2, "track_running_stats": True}, ones(2, 2, 4)
    yield nn.PixelShuffle, {"upscale_factor": 2}, ones(2, 4, 4, 4)
    yield nn.PixelUnshuffle, {"downscale_factor": 2}, ones(2, 2, 4, 4)
    for kind in (nn.RNNCell, nn.LSTMCell, nn.GRUCell):
        yield kind, {"input_size": 4, "hidden_size": 3}, ones(2, 4)
    yield nn.Embedding, {"num_embeddings": 3, "embedding_dim": 2}, np.ones((2, 4), int)


LAYERS = list(layers())
OPERANDS = {"x": ones(2, 2, 4, 4), "w": ones(2, 2, 2, 2)}
FUNCTIONS = [
    (cfund.conv, OPERANDS),
    (cfund.conv_transpose, OPERANDS),
    (cfund.conv_backward, OPERANDS | {"dy": ones(2, 2, 3, 3)}),
    (cfund.conv_transpose_backward, OPERANDS | {"dy": ones(2, 2, 5, 5)}),
    (nn.concat, {"arrays": [ones(2, 2)] * 2}),
    (nn.stack, {"arrays": [ones(2, 2)] * 2}),
    (nn.add, {"a": ones(2, 3), "b": ones(2, 3)}),
]
RECURRENT = [
    (kind, {"input_size": 4, "hidden_size": 3, "num_layers": 2}, ones(5, 2, 4))
    for kind in (nn.RNN, nn.LSTM, nn.GRU)
]
LANGUAGE_MODEL = nn.Sequential(nn.Embedding(3, 4, rng=0), nn.GRU(4, 3, batch_first=True, rng=0))
SEQUENCE_FUNCTIONS = [
    (nn.gradient_flow, {"layer": nn.LSTM(4, 3, rng=0), "x": ones(5, 2, 4)}),
    (nn.sequence_log_prob, {"model": LANGUAGE_MODEL, "tokens": np.ones((2, 4), int)}),
    (nn.generate, {"model": LANGUAGE_MODEL, "prefix": np.ones((2, 4), int), "steps": 2}),
]
