"""Published ONNX files: a call beside the fastest runtime, and the start beside OpenVINO's."""

import re
import tempfile
from pathlib import Path

import cfund.onnx
from benchmarks import runtimes
from benchmarks.harness import Table, check, first, race
from benchmarks.models import TOLERANCE
from benchmarks.published_files import TUNED, UNSEEN


def calls(name, path, feed, folder):
    model, inputs = cfund.onnx.load(path), list(feed.values())
    expected = runtimes.with_onnx_runtime(path, feed)()
    check(name, first(model(*inputs)), expected, TOLERANCE)
    (copy := folder / "model.onnx").write_bytes(path.read_bytes())  # ncnn writes beside it.
    peers = runtimes.working(copy, feed, expected, 10 * TOLERANCE)
    return peers | {"cfund": lambda: model(*inputs)}


def starts(name, path, feed, folder):
    return {
        "openvino": lambda: runtimes.with_openvino(path, feed)(),
        "cfund": lambda: cfund.onnx.load(path)(feed),
    }


def run(options):
    files = {
        k: v for k, v in (UNSEEN if options.unseen else TUNED).items() if re.search(options.rows, k)
    }
    tables = []
    for title, contenders in (("a call", calls), ("loading and the first call", starts)):
        table = Table(f"Published files, {title}")
        for name, file in files.items():
            if file.path is None:
                raise SystemExit(f"{name} needs the package {file.package}; see docs/benchmarks.md")
            feed = dict(zip(cfund.onnx.load(file.path).input_names, file.inputs, strict=True))
            with tempfile.TemporaryDirectory() as folder:
                times = race(contenders(name, file.path, feed, Path(folder)))
            table.add(name, times.pop("cfund"), times)
        tables.append(table.close())
    return tables
