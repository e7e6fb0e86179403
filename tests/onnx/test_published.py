"""Published files give ONNX Runtime's outputs, and the example reads text with three of them."""

import numpy as np
import pytest

import cfund.onnx
from benchmarks.published_files import TUNED, UNSEEN, page
from examples import onnx_ocr
from tests.compile.support import from_plan
from tests.onnx.support import assert_agree, published, reference

FILES = TUNED | UNSEEN


@pytest.mark.parametrize("name", FILES)
def test_outputs(name):
    package, file, inputs = FILES[name]
    model = cfund.onnx.load(path := published(package, file))
    expected = reference(path, dict(zip(model.input_names, inputs, strict=True)))
    assert_agree(from_plan(model, *inputs), expected, 2e-4)


@pytest.mark.parametrize("name", ["PaddleOCR reader", "Magika", "Silero, one chunk", "AECMOS"])
def test_a_step_against_the_gradient_changes_the_loss_as_it_says(name):
    package, file, inputs = FILES[name]
    model = cfund.onnx.load(published(package, file))

    def first(output):
        return output[0] if isinstance(output, tuple) else output

    y, backward = model.vjp(*inputs)
    dy = np.random.default_rng(0).standard_normal(first(y).shape, np.float32)
    grads, weights = backward(dy)[1], model.state_dict()
    change, losses = 1e-3 * np.abs(first(y) * dy).sum(), []
    rate = change / sum(np.square(gradient, dtype=float).sum() for gradient in grads.values())
    for step in (rate, -rate):
        model.load_state_dict({k: weights[k] + step * g for k, g in grads.items()}, strict=False)
        losses.append((first(model(*inputs)) * dy).sum(dtype=float))
    assert (losses[0] - losses[1]) / 2 == pytest.approx(change, rel=0.05)


@pytest.mark.parametrize("angle", [0, 180])
def test_the_example_reads_a_page(angle, tmp_path, monkeypatch, capsys):
    lines = ["Invoice 20471", "Three boxes of green tea", "Total due in March"]
    page(lines, 300, 700).rotate(angle).save(image := tmp_path / "page.png")
    models = published("rapidocr_onnxruntime", "models")
    monkeypatch.setattr("sys.argv", ["onnx_ocr.py", str(models), str(image)])
    onnx_ocr.main()
    assert capsys.readouterr().out.splitlines() == (lines[::-1] if angle else lines)
