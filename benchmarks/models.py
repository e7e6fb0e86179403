"""ResNet-18 at inference, beside PyTorch, ONNX Runtime and JAX.

The network is written once for the peers, over each one's operations, and every peer gets its
BatchNorm folded into the weights. PyTorch runs eagerly in both layouts, and frozen by TorchScript,
which prepacks its weights. Weights are random, so nothing is downloaded.
"""

import itertools
import re
import warnings
from types import SimpleNamespace

import jax
import numpy as np
import onnx
import torch

from benchmarks.harness import Table, check, race
from benchmarks.peers import onnx_call
from examples.resnet18 import resnet18

TUNED = [(1, 224), (8, 224)]  # Batch, and the side of the image.
UNSEEN = [(1, 288), (3, 160), (32, 64), (1, 500)]


def random_model(rng):
    """ResNet-18 with weights that keep its activations near 1."""
    model, state = resnet18(), {}
    for name, array in model.state_dict().items():
        if array.ndim > 1:
            state[name] = rng.normal(0, array[0].size ** -0.5, array.shape)
        elif array.ndim:
            is_scale = name.endswith(("weight", "running_var"))
            state[name] = rng.uniform(-0.2, 0.2, array.shape) + is_scale
    model.load_state_dict(state, strict=False)
    return model


def folded_weights(state):
    """The weight and bias of each convolution with its BatchNorm, and of the last layer."""
    weights = {"fc": (state["fc.weight"].copy(), state["fc.bias"].copy())}
    for key, weight in state.items():
        if weight.ndim == 4:
            name = key.removesuffix(".weight")
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            scale = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + 1e-5)
            shift = state[f"{norm}.bias"] - scale * state[f"{norm}.running_mean"]
            weights[name] = (weight * scale[:, None, None, None], shift)
    return weights


def network(ops, x):
    """ResNet-18 over `ops`, whose conv takes (x, name, stride, padding)."""
    x = ops.pool(ops.relu(ops.conv(x, "conv1", 2, 3)))
    for stage, index in itertools.product((1, 2, 3, 4), (0, 1)):
        block, stride = f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1
        y = ops.relu(ops.conv(x, f"{block}.conv1", stride, 1))
        y = ops.conv(y, f"{block}.conv2", 1, 1)
        x = ops.relu(ops.add(y, ops.conv(x, f"{block}.downsample.0", 2, 0) if stride > 1 else x))
    return ops.head(x)


def torch_call(weights, x, layout, frozen=False):
    functional = torch.nn.functional

    def tensor(array):
        tensor = torch.from_numpy(array)
        return tensor.contiguous(memory_format=layout) if array.ndim == 4 else tensor

    tensors = {name: tuple(map(tensor, pair)) for name, pair in weights.items()}
    ops = SimpleNamespace(
        conv=lambda x, name, stride, pad: functional.conv2d(x, *tensors[name], stride, pad),
        relu=torch.relu_,
        add=torch.Tensor.add_,
        pool=lambda x: functional.max_pool2d(x, 3, 2, 1),
        head=lambda x: functional.linear(x.mean((2, 3)), *tensors["fc"]),
    )

    class Network(torch.nn.Module):
        def forward(self, x):
            return network(ops, x)

    model, image = Network().eval(), tensor(x)
    if frozen:
        with warnings.catch_warnings(action="ignore"):
            model = torch.jit.optimize_for_inference(torch.jit.trace(model, image))
    return torch.inference_mode()(lambda: model(image))


def jax_call(weights, x):
    def forward(weights, x):
        def conv(x, name, stride, pad):
            weight, bias = weights[name]
            return bias + jax.lax.conv_general_dilated(
                x,
                weight,
                (stride,) * 2,
                [(pad, pad)] * 2,
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
            )

        window, strides, pads = (1, 3, 3, 1), (1, 2, 2, 1), ((0, 0), (1, 1), (1, 1), (0, 0))
        ops = SimpleNamespace(
            conv=conv,
            relu=jax.nn.relu,
            add=jax.numpy.add,
            pool=lambda x: jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, strides, pads),
            head=lambda x: x.mean((1, 2)) @ weights["fc"][0] + weights["fc"][1],
        )
        return network(ops, x)

    moved = {
        name: (weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T, bias)
        for name, (weight, bias) in weights.items()
    }
    operands = jax.device_put((moved, x.transpose(0, 2, 3, 1)))
    compiled = jax.jit(forward)
    return lambda: jax.block_until_ready(compiled(*operands))


def ort_call(weights, x):
    nodes = []

    def node(kind, *inputs, **attributes):
        nodes.append(onnx.helper.make_node(kind, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    ops = SimpleNamespace(
        conv=lambda x, name, stride, pad: node(
            "Conv", x, f"{name}0", f"{name}1", strides=[stride] * 2, pads=[pad] * 4
        ),
        relu=lambda x: node("Relu", x),
        add=lambda a, b: node("Add", a, b),
        pool=lambda x: node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        head=lambda x: node(
            "Gemm", node("Flatten", node("GlobalAveragePool", x)), "fc0", "fc1", transB=1
        ),
    )
    logits = network(ops, "x")
    constants = {f"{name}{i}": a for name, pair in weights.items() for i, a in enumerate(pair)}
    call = onnx_call(nodes, {"x": x}, constants, [logits])
    return lambda: call()[0]


def run(options):
    torch.set_num_threads(options.threads)
    rng = np.random.default_rng(0)
    model = random_model(rng)
    weights = folded_weights(model.state_dict())
    table = Table("ResNet-18, inference")
    for batch, side in UNSEEN if options.unseen else TUNED:
        name = f"resnet18 batch {batch}, {side}×{side}"
        if not re.search(options.rows, name):
            continue
        x = rng.standard_normal((batch, 3, side, side), np.float32)
        calls = {
            "cfund": lambda x=x: model(x),
            "torch": torch_call(weights, x, torch.contiguous_format),
            "torch-last": torch_call(weights, x, torch.channels_last),
            "torch-frozen": torch_call(weights, x, torch.contiguous_format, frozen=True),
            "ort": ort_call(weights, x),
            "jax": jax_call(weights, x),
        }
        expected = calls["torch"]()
        for who, call in calls.items():
            check(f"{name}, {who}", call(), expected, 1e-5)
        times = race(calls, seconds=0.3)
        table.add(name, times.pop("cfund"), times)
    return [table.close()]
