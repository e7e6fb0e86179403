"""Whole compiled models: inference beside the fastest runtime, and training beside PyTorch.

The models are in `benchmarks.networks`, and have random weights. Each peer's result is checked, and
one that cannot run a model, or gets it wrong, sits that row out. With ``--precision bfloat16``
cfund may use that, and each peer that has it runs in both precisions.
"""

import copy
import re
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

from benchmarks import networks, runtimes
from benchmarks.harness import Table, check, race
from benchmarks.networks import library, sequences
from benchmarks.peers import onnx_session
from cfund import nn

TOLERANCE = 2e-4
TOLERANCES = {"float32": TOLERANCE, "bfloat16": 5e-2}
BLOCKS = [32, 64, 128, 256]


def twins(build, shape, precision):
    """Return a model in PyTorch and in cfund, with the same weights and real statistics."""
    torch.manual_seed(0)
    theirs, ours = build(library.of_torch()), build(library.of_cfund())
    for module in theirs.modules():
        if hasattr(module, "running_mean") and module.track_running_stats:
            module.momentum = None  # An even average.
            module.weight.data.uniform_(0.3, 0.7)
    with torch.no_grad():
        theirs(torch.randn(4, *shape[1:]))
    ours.load_state_dict({name: value.numpy() for name, value in theirs.state_dict().items()})
    return theirs, nn.compile(ours, precision), torch.randn(shape)


def layouts(model, x):
    """Return PyTorch's model and input in each layout that it has."""
    found = {"torch": (copy.deepcopy(model), x)}
    if x.ndim == 4:
        last = {"memory_format": torch.channels_last}
        found["torch-last"] = copy.deepcopy(model).to(**last), x.contiguous(**last)
    return found


def inference(name, network, folder, precision):
    theirs, ours, x = twins(network.build, network.inference, precision)
    array, path, tolerance = x.numpy(), folder / "model.onnx", TOLERANCES[precision]
    with torch.no_grad():
        expected = theirs.eval()(x).numpy()
        torch.onnx.export(theirs, (x,), path, dynamo=False, input_names=["x"])
        peers = runtimes.working(path, {"x": array}, expected, 10 * tolerance, precision)
        for who, (model, given) in layouts(theirs, x).items():
            frozen = torch.jit.freeze(torch.jit.trace(model, given))
            peers[who] = torch.inference_mode()(lambda f=frozen, given=given: f(given))
    if rounding := peers.get("openvino-bf16"):  # Random weights can magnify any rounding.
        tolerance = max(tolerance, np.abs(rounding() - expected).max() / np.abs(expected).max())
    check(name, ours(array), expected, tolerance)
    return peers | {"cfund": lambda: ours(array)}


def training(name, network, folder, precision):
    """A step is the forward pass, the mean squared error, the backward pass and Adam's update."""
    theirs, ours, x = twins(network.build, network.training, precision)
    array, optimizer = x.numpy(), nn.Adam(ours, lr=1e-4)
    target = np.random.default_rng(0).standard_normal(ours(array).shape, np.float32)

    def their_step(model, given, autocast=False):
        adam, wanted = torch.optim.Adam(model.parameters(), 1e-4, fused=True), torch.tensor(target)

        def step():
            adam.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, autocast):
                loss = torch.nn.functional.mse_loss(model(given), wanted)
            loss.backward()
            adam.step()
            return loss.item()

        return step

    def our_step():
        y, backward = ours.vjp(array)
        loss, dy = nn.mse_loss(y, target)
        optimizer.step(backward(dy)[1])
        return loss

    calls = {who: their_step(*pair) for who, pair in layouts(theirs, x).items()}
    if precision == "bfloat16":
        calls |= {
            f"{who}-bf16": their_step(*pair, True) for who, pair in layouts(theirs, x).items()
        }
    losses = [[step() for _ in range(3)] for step in (our_step, calls["torch"])]
    check(name, *losses, max(2e-3, TOLERANCES[precision]))
    return calls | {"cfund": our_step}


class StatefulWaveNet(torch.nn.Module):
    """The WaveNet as a runtime needs it, with the past of each block as an input and an output."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, *pasts):
        first, *blocks, last = self.model
        x, futures = first(x), []
        for block, past in zip(blocks, pasts, strict=True):
            joined = torch.cat([past, x], 2)
            futures.append(joined[:, :, -past.shape[2] :])
            x = block(joined)
        return last(x), *futures


def streaming(block, folder, precision):
    theirs, ours, x = twins(sequences.wavenet, (1, 1, 2048), precision)
    pasts = [torch.zeros(1, sequences.WAVENET_WIDTH, 2 * d) for d in sequences.WAVENET_DILATIONS]
    names, path = ["x", *[f"past{i}" for i in range(len(pasts))]], folder / "stream.onnx"
    given = x[:, :, :block], *pasts
    torch.onnx.export(StatefulWaveNet(theirs), given, path, dynamo=False, input_names=names)

    def their_stream(threads):
        session, state = onnx_session(str(path), threads), [past.numpy() for past in pasts]

        def call(chunk):
            y, *state[:] = session.run(None, dict(zip(names, (chunk, *state), strict=True)))
            return y

        return call

    chunks = [chunk.numpy().copy() for chunk in x.split(block, 2)]
    streams = {"ort": their_stream(None), "ort-1": their_stream(1), "cfund": nn.Stream(ours)}
    lasts = {who: [stream(chunk) for chunk in chunks][-1] for who, stream in streams.items()}
    check(f"blocks of {block}", lasts["cfund"], lasts["ort"], TOLERANCES[precision])
    return {who: lambda stream=stream: stream(chunks[0]) for who, stream in streams.items()}


def run(options):
    torch.set_num_threads(options.threads)
    chosen = networks.UNSEEN if options.unseen else networks.TUNED
    rows = {
        "Whole models, inference": {name: (inference, name, n) for name, n in chosen.items()},
        "Whole models, a training step": {
            f"{name}, training": (training, name, n) for name, n in chosen.items() if n.training
        },
        "A WaveNet in a stream": {
            f"Blocks of {block} samples": (streaming, block)
            for block in BLOCKS
            if not options.unseen
        },
    }
    tables = []
    for title, cases in rows.items():
        if not (names := [name for name in cases if re.search(options.rows, name)]):
            continue
        table = Table(title)
        for name in names:
            prepare, *arguments = cases[name]
            with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
                times = race(prepare(*arguments, Path(folder), options.precision))
            table.add(name.removesuffix(", training"), times.pop("cfund"), times)
        tables.append(table.close())
    return tables
