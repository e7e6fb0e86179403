"""A CNN learns MNIST."""

import numpy as np

from benchmarks import training
from cfund import nn


def test_mnist_reaches_95_percent(shared):
    x, y = training.digits(shared)
    epoch, model = training.cfund_trainer(x[:4000], y[:4000])
    for _ in range(5):
        epoch()
    assert np.mean(nn.predict(model, x[4000:]).argmax(1) == y[4000:]) >= 0.95
