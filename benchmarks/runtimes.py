"""The runtimes of ONNX files, on cfund's number of threads."""

import contextlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import ncnn
import numpy as np
import openvino

import cfund
from benchmarks.harness import check
from benchmarks.peers import onnx_session


def with_onnx_runtime(path, feed, threads=None):
    session = onnx_session(str(path), threads)
    return lambda: session.run(None, feed)[0]


def with_openvino(path, feed, precision="f32"):
    settings = {
        "INFERENCE_NUM_THREADS": cfund.get_num_threads(),
        "INFERENCE_PRECISION_HINT": precision,
        "ENABLE_CPU_PINNING": False,  # It would leave the caller pinned for the other contenders.
    }
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(x.shape) for name, x in feed.items()})  # Fixed sizes are faster.
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0]


NCNN_TRIAL = """
import sys, ncnn, numpy
net, x = ncnn.Net(), numpy.zeros([int(size) for size in sys.argv[3:]], "f")
assert not net.load_param(sys.argv[1]) and not net.load_model(sys.argv[2])
with net.create_extractor() as extractor:
    extractor.input("in0", ncnn.Mat(x))
    assert not extractor.extract("out0")[0]
"""


def with_ncnn(path, feed, bfloat16=False):
    if [x.dtype for x in feed.values()] != [np.float32]:
        raise RuntimeError("this takes one input of floats")
    converter = Path(importlib.util.find_spec("pnnx").origin).with_name("pnnx")
    subprocess.run(
        [converter, path.name, "fp16=0"], cwd=path.parent, check=True, capture_output=True
    )
    net, (x,) = ncnn.Net(), feed.values()
    net.opt.num_threads, net.opt.use_vulkan_compute = cfund.get_num_threads(), False
    for lowering in ("fp16_storage", "fp16_packed", "fp16_arithmetic"):
        setattr(net.opt, f"use_{lowering}", False)
    net.opt.use_bf16_storage = bfloat16
    files = [str(path.with_suffix(f".ncnn.{suffix}")) for suffix in ("param", "bin")]
    # ncnn crashes on some converted models, so another process tries this one first.
    trial = [sys.executable, "-c", NCNN_TRIAL, *files, *map(str, x[0].shape)]
    subprocess.run(trial, check=True, capture_output=True)
    net.load_param(files[0])
    net.load_model(files[1])

    def call():
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(x[0]))
            return np.array(extractor.extract("out0")[1])[None]

    return call


MAKERS = {
    "ort": with_onnx_runtime,
    "ort-1": lambda path, feed: with_onnx_runtime(path, feed, threads=1),
    "openvino": with_openvino,
    "ncnn": with_ncnn,
}
BFLOAT16_MAKERS = {
    "openvino-bf16": lambda path, feed: with_openvino(path, feed, "bf16"),
    "ncnn-bf16": lambda path, feed: with_ncnn(path, feed, bfloat16=True),
}


def working(path, feed, expected, tolerance, precision="float32"):
    """Return a call for each runtime that gives the `expected` output of a file."""
    calls = {}
    for name, make in (MAKERS | (BFLOAT16_MAKERS if precision == "bfloat16" else {})).items():
        with contextlib.suppress(RuntimeError, SystemExit, subprocess.CalledProcessError):
            call = make(path, feed)
            check(name, call(), expected, tolerance)
            calls[name] = call
    return calls
