"""Recurrent layers: training (forward and all gradients), inference, and one step at a time."""

import argparse
import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import torch

import cfund
from benchmarks.harness import Table, check, race
from benchmarks.peak import seconds_at_peak
from benchmarks.peers import onnx_call
from benchmarks.rnn_shapes import WORKLOADS, Workload, unseen_workloads
from cfund import nn

# For each cell, the place in PyTorch's order of each of ONNX's gates.
ONNX_GATES = {"RNN": [0], "LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}
JAX_UNROLLS = (1, 8)

Calls = dict[str, Callable[[], object]]


class Case(NamedTuple):
    """A layer and its arrays. A single step is given a state, as in a stream."""

    work: Workload
    layer: nn.Module
    x: np.ndarray
    dy: np.ndarray
    state: tuple[np.ndarray, ...]

    @classmethod
    def of(cls, work: Workload) -> "Case":
        options = {"bidirectional": work.bidirectional, "dtype": work.dtype, "rng": 0}
        layer = getattr(nn, work.cell)(work.inputs, work.hidden, work.layers, **options)
        rng = np.random.default_rng(0)
        x, dy, *state = (
            rng.standard_normal((steps, work.batch, size), work.dtype)
            for steps, size in [
                (work.steps, work.inputs),
                (work.steps, work.directions * work.hidden),
                *[(1, work.hidden)] * (work.steps == 1) * (1 + (work.cell == "LSTM")),
            ]
        )
        return cls(work, layer, x, dy, tuple(state))

    def state_as(self, convert: Callable[[np.ndarray], object]) -> object:
        parts = tuple(map(convert, self.state))
        return parts[0] if len(parts) == 1 else parts or None

    def weights(self, layer: int) -> list[list[np.ndarray]]:
        """W_ih, W_hh, b_ih and b_hh for each direction."""
        return [
            [
                getattr(self.layer, f"{kind}_l{layer}{suffix}")
                for kind in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            ]
            for suffix in ["", "_reverse"][: self.work.directions]
        ]


def cfund_calls(case: Case, train: bool) -> Calls:
    layer, x, state = case.layer, case.x, case.state_as(np.asarray)

    def training_pass() -> list[np.ndarray]:
        # A new array, as after an optimizer's step, makes the layer pack its weights anew.
        layer.weight_hh_l0 = layer.weight_hh_l0[:]
        (dx, _), grads = layer.vjp(x)[1](case.dy)
        return [dx, *grads.values()]

    return {"cfund": training_pass if train else lambda: layer(x, state)}


def torch_calls(case: Case, train: bool) -> Calls:
    work = case.work
    options = {"bidirectional": work.bidirectional, "dtype": getattr(torch, work.dtype)}
    layer = getattr(torch.nn, work.cell)(work.inputs, work.hidden, work.layers, **options)
    layer.load_state_dict({name: torch.tensor(a) for name, a in case.layer.state_dict().items()})
    x, dy = torch.tensor(case.x, requires_grad=train), torch.tensor(case.dy)
    state, sources = case.state_as(torch.tensor), [x, *layer.parameters()]
    if train:
        return {"PyTorch": lambda: torch.autograd.grad(layer(x)[0], sources, dy)}
    layer.eval()
    return {"PyTorch": torch.inference_mode()(lambda: layer(x, state))}


def onnx_calls(case: Case, train: bool) -> Calls:
    work = case.work
    if train or work.dtype != "float32":
        return {}
    order, make_node = ONNX_GATES[work.cell], onnx.helper.make_node
    options = {"hidden_size": work.hidden}
    options |= {"direction": "bidirectional"} if work.bidirectional else {}
    options |= {"linear_before_reset": 1} if work.cell == "GRU" else {}
    first = dict(zip(["h", "c"], case.state, strict=False))
    last = [f"last_{name}" for name in first]
    nodes, constants, y = [], {"shape": np.array([0, 0, -1])}, "x"
    for i in range(work.layers):
        if i:
            nodes.append(make_node("Transpose", [y], [f"joined{i}"], perm=[0, 2, 1, 3]))
            nodes.append(make_node("Reshape", [f"joined{i}", "shape"], [y := f"x{i}"]))
        w, r, *biases = (
            np.stack([np.concatenate([np.split(a, len(order))[g] for g in order]) for a in arrays])
            for arrays in zip(*case.weights(i), strict=True)
        )
        constants |= {f"w{i}": w, f"r{i}": r, f"b{i}": np.concatenate(biases, axis=1)}
        inputs = [y, f"w{i}", f"r{i}", f"b{i}", "", *first]
        nodes.append(make_node(work.cell, inputs, [y := f"y{i}", *last], **options))
    return {"ONNX Runtime": onnx_call(nodes, {"x": case.x, **first}, constants, [y, *last])}


def jax_step(cell: str, w: jax.Array, b: jax.Array, state: tuple, projected: jax.Array) -> tuple:
    h, hidden = state[0], state[0] @ w + b
    if cell == "RNN":
        state = (jnp.tanh(projected + hidden),)
    elif cell == "LSTM":
        i, f, g, o = jnp.split(projected + hidden, 4, axis=-1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        state = jax.nn.sigmoid(o) * jnp.tanh(c), c
    else:
        (xr, xz, xn), (hr, hz, hn) = jnp.split(projected, 3, -1), jnp.split(hidden, 3, -1)
        z, n = jax.nn.sigmoid(xz + hz), jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
        state = (n + z * (h - n),)
    return state, state[0]


def jax_calls(case: Case, train: bool) -> Calls:
    """A compiled scan, with the input projection hoisted out of it, rolled and unrolled."""
    work = case.work
    jax.config.update("jax_enable_x64", work.dtype == "float64")
    zeros = (np.zeros((work.batch, work.hidden), work.dtype),) * (1 + (work.cell == "LSTM"))
    weights = jax.tree.map(np.transpose, [case.weights(i) for i in range(work.layers)])
    first = tuple(part[0] for part in case.state) or zeros
    arrays = jax.tree.map(jnp.asarray, (case.x, weights, first, case.dy))

    def compiled(unroll: int) -> Callable[[], object]:
        def forward(x: jax.Array, weights: list, first: tuple) -> tuple:
            for directions in weights:
                ys = []
                for reverse, (w_ih, w_hh, b_ih, b_hh) in enumerate(directions):
                    step = jax.tree_util.Partial(jax_step, work.cell, w_hh, b_hh)
                    last, y = jax.lax.scan(
                        step, first, x @ w_ih + b_ih, reverse=bool(reverse), unroll=unroll
                    )
                    ys.append(y)
                x = jnp.concatenate(ys, axis=-1)
            return x, last

        def gradients(x: jax.Array, weights: list, first: tuple, dy: jax.Array) -> tuple:
            return jax.vjp(lambda *sources: forward(*sources, first)[0], x, weights)[1](dy)

        arguments = arrays if train else arrays[:3]
        call = jax.jit(gradients if train else forward).lower(*arguments).compile()
        return lambda: jax.block_until_ready(call(*arguments))

    return {"JAX" + " unrolled" * (n > 1): compiled(n) for n in JAX_UNROLLS if n <= work.steps}


def check_results(name: str, calls: Calls, train: bool, tolerance: float) -> None:
    """Compare all gradients with PyTorch's, and each peer's first result with ours."""
    ours = calls["cfund"]()
    for peer, call in calls.items():
        results = call()
        if peer == "ONNX Runtime":
            results = [results[0].swapaxes(1, 2).reshape(ours[0].shape)]
        for i in range(len(ours) if train and peer == "PyTorch" else 1):
            check(f"{name} against {peer}", ours[i], results[i], tolerance)


def measure(title: str, workloads: dict[str, Workload], train: bool, quick: bool) -> Table:
    table = Table(title)
    for name, work in workloads.items():
        case, calls = Case.of(work), {}
        for contender in (cfund_calls, torch_calls, onnx_calls, jax_calls):
            calls |= contender(case, train)
        check_results(name, calls, train, 1e-4 if work.dtype == "float32" else 1e-11)
        times = race(calls, seconds=0.02, rounds=2) if quick else race(calls)
        ideal = seconds_at_peak(work.operations * (3 if train else 1), work.dtype)
        table.add(name, times.pop("cfund"), times, ideal)
    return table.close()


def run(options: argparse.Namespace) -> list[Table]:
    torch.set_num_threads(cfund.get_num_threads())
    seconds_at_peak(1)  # It prints the peak, which belongs above the tables.
    workloads = unseen_workloads() if options.unseen else WORKLOADS
    tables = []
    for kind, train in [("training", True), ("inference", False)]:
        chosen = {
            name: work
            for name, work in workloads.items()
            if re.search(options.rows, f"{name} {kind}") and not (train and work.steps == 1)
        }
        if chosen:
            tables.append(measure(f"Recurrent {kind}", chosen, train, quick=options.unseen))
    return tables
