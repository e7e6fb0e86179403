"""The examples do what they say, and a CNN learns MNIST."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from benchmarks import training
from cfund import nn

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_digits_reach_97_percent():
    assert runpy.run_path(EXAMPLES / "digits.py")["accuracy"] >= 0.97


def test_the_forecast_beats_every_naive_one():
    pytest.importorskip("statsmodels")
    errors = runpy.run_path(EXAMPLES / "forecast.py")["errors"]
    assert min(errors, key=errors.get) == "LSTM"


def test_mnist_reaches_95_percent(shared):
    x, y = training.digits(shared)
    epoch, model = training.cfund_trainer(x[:4000], y[:4000])
    for _ in range(5):
        epoch()
    assert np.mean(nn.predict(model, x[4000:]).argmax(1) == y[4000:]) >= 0.95
