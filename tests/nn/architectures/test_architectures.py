"""Well-known models, with no hand-written gradient, agree with PyTorch and train."""

from typing import Any, NamedTuple

import numpy as np
import pytest

from cfund import nn
from cfund.nn import functional as F
from tests.nn.architectures import in_cfund
from tests.nn.model_support import Custom, assert_same, normal, randomize, widened

# PyTorch's weight norm with these keys is the one that published weights have.
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


class Case(NamedTuple):
    model: str
    sizes: tuple
    loss: str
    x: np.ndarray
    target: Any
    lengths: np.ndarray | None = None

    def build(self, library=in_cfund):
        return getattr(library, self.model)(*self.sizes)

    @property
    def options(self):
        return {} if self.lengths is None else {"lengths": self.lengths}


IMAGES, STRIPS, SIGNALS = normal(4, 1, 11, 14), normal(4, 1, 8, 21), normal(4, 3, 20)
RECORDS, LENGTHS = normal(4, 7, 3), np.array([5, 7, 1, 4])
SOURCES = np.sin(np.arange(64) * np.array([[0.3], [1.9]]) + normal(4, 2, 1)) + normal(4, 2, 64) / 9
LABELS = np.array([[1, 2, 2], [3, 0, 0], [2, 1, 0], [3, 3, 1]]), np.array([3, 1, 2, 3])
KINDS = np.array([0, 1, 2, 1])

CASES = {
    "U-Net": Case("UNet", (3, 3), "dice_loss", IMAGES, np.digitize(IMAGES[:, 0], [-0.5, 0.5])),
    "CRNN": Case("CRNN", (8, 3, 4), "ctc_loss", STRIPS, LABELS),
    "TCN": Case("TCN", (3, 6, 3), "mse_loss", SIGNALS, SIGNALS[:, 0, :, None]),
    "Conv-TasNet": Case("ConvTasNet", (6, 4, 3, 8), "si_snr_loss", SOURCES.sum(1), SOURCES),
    "causal Conv-TasNet": Case(
        "ConvTasNet", (6, 4, 3, 8, True), "si_snr_loss", SOURCES.sum(1), SOURCES[..., :-4]
    ),
    "attention": Case("AttentionGRU", (3, 5, 3), "cross_entropy", RECORDS, KINDS, LENGTHS),
    "masked attention": Case(
        "MaskedAttentionGRU", (3, 5, 3), "cross_entropy", RECORDS, KINDS, LENGTHS
    ),
    "VAE": Case("VAE", (6, 8, 2), "elbo", normal(4, 6), normal(4, 6)),
    "layer-norm LSTM": Case("LayerNormLSTM", (3, 5), "mse_loss", RECORDS, RECORDS[..., :1]),
}


def each(function, arrays):
    return tuple(map(function, arrays)) if isinstance(arrays, tuple) else function(arrays)


def in_float64(model):
    return randomize(widened(model))


@pytest.mark.parametrize("name", CASES)
def test_outputs_loss_and_gradients_are_pytorchs(name, monkeypatch):
    torch = pytest.importorskip("torch")
    from tests.nn.architectures import in_torch

    case = CASES[name]
    model, reference = in_float64(case.build()), case.build(in_torch).double()
    assert list(model.state_dict()) == list(reference.state_dict())
    reference.load_state_dict({k: torch.tensor(v) for k, v in model.state_dict().items()})

    y, backward = model.vjp(case.x, rng=0, **case.options)
    loss, dy = nn.value_and_grad(getattr(in_cfund, case.loss))(y, case.target)
    dx, grads = backward(dy)

    monkeypatch.setattr(torch, "randn_like", lambda like: torch.tensor(noise(like.shape)))
    x = torch.tensor(case.x, requires_grad=True)
    options = {key: torch.tensor(value) for key, value in case.options.items()}
    expected = reference(x, **options)
    expected_loss = getattr(in_torch, case.loss)(expected, each(torch.tensor, case.target))
    expected_loss.backward()

    def assert_equal(ours, theirs):
        pairs = zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]
        for array, tensor in pairs:
            assert_same(array, tensor.detach().numpy(), 1e-9)

    assert_equal(y, expected)
    assert_equal(loss, expected_loss)
    assert_equal(dx, x.grad)
    assert list(grads) == [key for key, _ in reference.named_parameters()]
    for key, parameter in reference.named_parameters():
        unused = parameter.grad is None  # The last block of Conv-TasNet needs no residual.
        assert_equal(grads[key], torch.zeros_like(parameter) if unused else parameter.grad)
    assert_equal(tuple(model.state_dict().values()), reference.state_dict().values())
    assert_equal(model(case.x, **case.options), reference.eval()(x, **options))


def noise(shape):
    """What the first `randn_like` of a call with ``rng=0`` draws."""
    return np.array(Custom(lambda _, x: F.randn_like(x)).vjp(np.zeros(shape), rng=0)[0])


@pytest.mark.parametrize("name", CASES)
def test_fit_lowers_the_loss(name):
    case = CASES[name]
    model = case.build()
    before = model.parameters()
    history = nn.fit(
        model,
        case.x.astype(np.float32),
        each(lambda y: y.astype(np.float32) if y.dtype.kind == "f" else y, case.target),
        loss=getattr(in_cfund, case.loss),
        optimizer=nn.Adam(model, lr=0.02),
        epochs=20,
        rng=0,
        progress=False,
        **case.options,
    )
    first, *_, last = history["loss"]
    assert last < 0.8 * first
    unchanged = [key for key, array in model.parameters().items() if (array == before[key]).all()]
    assert all(key.startswith("blocks.2.residual") for key in unchanged)


@pytest.mark.parametrize("sizes", [[8], [1, 1, 2, 0, 13, 3]], ids=str)
@pytest.mark.parametrize(("name", "output_axis"), [("TCN", 1), ("causal Conv-TasNet", 2)])
def test_causal_models_stream(name, output_axis, sizes):
    model, x = in_float64(CASES[name].build()), CASES[name].x
    cuts = np.cumsum(sizes * x.shape[-1])
    chunks = np.split(x, cuts[cuts < x.shape[-1]], axis=-1)
    assert_same(np.concatenate(list(map(nn.Stream(model), chunks)), output_axis), model(x), 1e-9)


def test_global_layer_norm_cannot_stream():
    case = CASES["Conv-TasNet"]
    with pytest.raises(ValueError, match=r"TasNorm.*all the steps"):
        nn.Stream(case.build())(case.x)


@pytest.mark.parametrize(
    ("name", "axis", "lengths"),
    [
        ("CRNN", 3, [21, 9, 14, 4]),
        ("TCN", 2, [20, 3, 11, 1]),
        ("Conv-TasNet", 1, [64, 23, 40, 8]),
        ("causal Conv-TasNet", 1, [64, 23, 40, 8]),
        ("attention", 1, LENGTHS),
        ("masked attention", 1, LENGTHS),
        ("layer-norm LSTM", 1, LENGTHS),
    ],
)
def test_padded_records_get_what_they_get_alone(name, axis, lengths):
    model, x = in_float64(CASES[name].build()), CASES[name].x.copy()
    records = [x[[i]].take(range(n), axis) for i, n in enumerate(lengths)]
    for row, length in zip(np.moveaxis(x, axis, 1), lengths, strict=True):
        row[length:] = 1e3
    y, backward = model.vjp(x, lengths=np.array(lengths), training=False)
    assert_same(model(x, lengths=np.array(lengths)), y, 1e-9)

    dy, totals = normal(*y.shape), dict.fromkeys(model.parameters(), 0)
    for i, record in enumerate(records):
        options = {"lengths": np.array([lengths[i]])} if name == "masked attention" else {}
        alone, backward_alone = model.vjp(record, training=False, **options)
        own = tuple(map(slice, alone.shape))
        assert_same(y[[i]][own], alone, 1e-9)
        for key, grad in backward_alone(dy[[i]][own])[1].items():
            totals[key] = totals[key] + grad
    for key, grad in backward(dy)[1].items():
        assert_same(grad, totals[key], 1e-8)
