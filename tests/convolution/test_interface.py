"""Dtypes, layouts and errors."""

import numpy as np
import pytest

import cfund
from tests.convolution.cases import operands
from tests.support import assert_close, channels_last

X, W, BIAS = operands((2, 4, 9, 8), (6, 4, 3, 3))


@pytest.mark.parametrize(
    ("x", "w", "expected"),
    [
        ("f4", "f4", "f4"),
        ("f4", "f8", "f8"),
        ("f2", "f4", "f4"),
        ("u1", "f4", "f8"),
        ("?", "i8", "f8"),
    ],
)
def test_promotion(x, w, expected):
    y = cfund.conv(np.ones((1, 2, 3), x), np.ones((1, 2, 3), w))
    assert (y.dtype, y.item()) == (expected, 6)


def test_unbatched_input():
    y = cfund.conv(X[0], W, BIAS)
    np.testing.assert_array_equal(y, cfund.conv(X[:1], W, BIAS)[0])
    dx, dw, _ = cfund.conv_backward(y, X[0], W)
    expected = cfund.conv_backward(y[None], X[:1], W)
    np.testing.assert_array_equal(dx, expected[0][0])
    np.testing.assert_array_equal(dw, expected[1])


def test_results_follow_the_layout_of_x():
    y = cfund.conv(X, W)
    assert y.flags.c_contiguous
    assert y.flags.writeable
    assert cfund.conv(channels_last(X), W).transpose(0, 2, 3, 1).flags.c_contiguous
    assert cfund.conv_backward(channels_last(y), X, W)[0].flags.c_contiguous


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X[0, 0]}, ValueError, r"x must have shape \(N, C, H, W\)"),
        ({"x": X.transpose(0, 2, 3, 1)}, ValueError, "9 channels.*take 4; channels come before"),
        ({"x": X[..., :2]}, ValueError, r"\(9, 2\) is too small"),
        ({"x": np.ma.array(X)}, TypeError, "x is a masked array"),
        ({"x": X + 1j}, TypeError, "x must hold real numbers"),
        ({"x": [[1], [1, 2]]}, ValueError, "x must be a rectangular"),
        ({"w": W[0, 0]}, ValueError, "w must have two channel axes"),
        ({"w": W[..., :0]}, ValueError, "w must not be empty"),
        ({"bias": BIAS[:5]}, ValueError, r"bias must have shape \(6,\)"),
        ({"stride": 0}, ValueError, "stride must be at least 1"),
        ({"stride": 1.0}, TypeError, "stride must be an integer"),
        ({"dilation": (1, 1, 1)}, ValueError, "dilation must be an integer or 2"),
        ({"padding": -1}, ValueError, "padding must be at least 0"),
        ({"padding": "full"}, ValueError, "padding must be one of"),
        ({"padding": (1, 1, 1, 1)}, ValueError, "one .before, after. pair for each"),
        ({"padding": 8, "padding_mode": "reflect"}, ValueError, "at most 7 cells"),
        ({"padding_mode": "wrap"}, ValueError, "padding_mode must be one of"),
        ({"groups": 4}, ValueError, "groups=4 must divide"),
        ({"method": "fft"}, ValueError, "method must be one of"),
        ({"padding": 2**40}, MemoryError, "too large"),
        ({"padding": 2**61}, MemoryError, "too large"),
    ],
)
def test_errors_name_the_argument(change, error, message):
    with pytest.raises(error, match=message):
        cfund.conv(**{"x": X, "w": W, "bias": BIAS, **change})


def test_errors_of_the_other_functions():
    with pytest.raises(ValueError, match=r"dy must have the output's shape \(2, 6, 7, 6\)"):
        cfund.conv_backward(X, X, W)
    with pytest.raises(ValueError, match="output_padding must be below"):
        cfund.conv_transpose(X, W[:4], stride=2, output_padding=2)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular", "transposed"])
def test_parity_with_pytorch(rank, mode):
    torch = pytest.importorskip("torch")
    options = {"stride": 2, "padding": 2, "dilation": 2, "groups": 2}
    if mode == "transposed":
        kind, forward, backward = (
            "ConvTranspose",
            cfund.conv_transpose,
            cfund.conv_transpose_backward,
        )
        options["output_padding"] = 1
    else:
        kind, forward, backward = "Conv", cfund.conv, cfund.conv_backward
        options["padding_mode"] = mode
    layer = getattr(torch.nn, f"{kind}{rank}d")(4, 6, 3, dtype=torch.float64, **options)
    x = torch.randn(2, 4, *[7, 8, 9][:rank], dtype=torch.float64, requires_grad=True)
    y = layer(x)
    gradients = torch.autograd.grad(y, (x, layer.weight, layer.bias), y)

    x, y, w, bias = (tensor.detach().numpy() for tensor in (x, y, layer.weight, layer.bias))
    assert_close(forward(x, w, bias, **options), y)
    for result, expected in zip(backward(y, x, w, **options), gradients, strict=True):
        assert_close(result, expected.numpy())
