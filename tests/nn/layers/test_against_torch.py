"""Each layer beside PyTorch's of the same name, built from the same arguments."""

import numpy as np
import pytest

from cfund import nn
from tests.nn.layers.checks import check_layer, normal
from tests.support import assert_close

torch = pytest.importorskip("torch")

IMAGES, SERIES, VOLUMES = (2, 5, 11, 14), (3, 5, 23), (2, 5, 6, 7, 8)
PLAIN = "ReLU ReLU6 LeakyReLU ELU Sigmoid Tanh SiLU Mish GELU Hardswish Hardsigmoid Softplus"
CASES = [
    *[(name, (), IMAGES) for name in PLAIN.split()],
    ("LeakyReLU", (0.2,), SERIES),
    ("ELU", (0.5,), SERIES),
    ("GELU", ("tanh",), SERIES),
    ("Softplus", (5.0,), SERIES),
    ("Softplus", (2.0, 3.0), SERIES),
    ("Softmax", (1,), IMAGES),
    ("LogSoftmax", (-1,), IMAGES),
    ("MaxPool1d", (3, 2, 1, 2, False, True), SERIES),
    ("MaxPool2d", (2,), IMAGES),
    ("MaxPool2d", ((3, 2), (2, 3), 1, 1, False, True), IMAGES),
    ("MaxPool3d", (3, 2, 1), VOLUMES),
    ("AvgPool1d", (4, 3, 2, True), SERIES),
    ("AvgPool2d", (3, 2, 1, True, False), IMAGES),
    ("AvgPool3d", (2, 2, 1, True, True, 3), VOLUMES),
    ("AdaptiveAvgPool1d", (30,), SERIES),
    ("AdaptiveAvgPool2d", ((None, 3),), IMAGES),
    ("AdaptiveAvgPool3d", (1,), VOLUMES),
    ("AdaptiveMaxPool2d", ((4, 5),), IMAGES),
    ("Upsample", (None, 2), VOLUMES),
    ("Upsample", ((26, 9),), IMAGES),
    ("Upsample", (None, (1.7, 0.6)), IMAGES),
    ("Upsample", (None, 1.7, "nearest", None, True), SERIES),
    ("Upsample", (None, 2.5, "nearest-exact"), SERIES),
    ("BatchNorm1d", (5,), (9, 5)),
    ("BatchNorm1d", (5, 1e-3, None, False), SERIES),
    ("BatchNorm2d", (5,), IMAGES),
    ("BatchNorm3d", (5, 1e-5, 0.3, True, False), VOLUMES),
    ("LayerNorm", ((11, 14),), IMAGES),
    ("LayerNorm", (23, 1e-3, True, False), SERIES),
]


@pytest.mark.parametrize(("name", "arguments", "shape"), CASES, ids=str)
def test_training_and_then_inference(name, arguments, shape):
    ours, theirs = getattr(nn, name)(*arguments), getattr(torch.nn, name)(*arguments)
    x = np.round(8 * normal(shape, np.float32)) / 2  # With ties, and points on each kink.
    for parameter in theirs.parameters():
        parameter.data = torch.tensor(normal(parameter.shape, np.float32))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())

    tensor = torch.tensor(x, requires_grad=True)
    y = theirs(tensor)
    dy = normal(y.shape, np.float32, 1)
    y.backward(torch.tensor(dy))
    ours.vjp(x)
    for key, value in theirs.state_dict().items():
        np.testing.assert_allclose(ours.state_dict()[key], value, atol=1e-5)
    assert_close(ours(x), theirs.eval()(tensor).detach().numpy())
    grads = {key: value.grad.numpy() for key, value in theirs.named_parameters()}
    check_layer(ours, x, y.detach().numpy(), dy, tensor.grad.numpy(), grads)


def test_nan_and_infinity_in_a_maximum():
    x = np.random.default_rng(0).choice([np.nan, -np.inf, np.inf, 0, 1], IMAGES)
    tensor = torch.tensor(x, requires_grad=True)
    expected = torch.nn.MaxPool2d(2, 1, 1)(tensor)
    expected.backward(torch.ones_like(expected))
    y, backward = nn.MaxPool2d(2, 1, 1).vjp(x)
    np.testing.assert_array_equal(y, expected.detach())
    np.testing.assert_array_equal(backward(np.ones(y.shape))[0], tensor.grad)
