"""Files from PyTorch's two exporters give PyTorch's values and gradients."""

import warnings

import numpy as np
import pytest

import cfund.onnx
from tests.compile.support import kernels
from tests.onnx.support import assert_agree, normal

torch = pytest.importorskip("torch")
F = torch.nn.functional


class Segmenter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = torch.nn.Conv2d(3, 8, 3, 2, 1), torch.nn.BatchNorm2d(8)
        self.depthwise, self.slopes = torch.nn.Conv2d(8, 8, 3, 1, 1, groups=8), torch.nn.PReLU(8)
        self.spread, self.gain = (
            torch.nn.ConvTranspose2d(16, 4, 2, 2),
            torch.nn.Parameter(torch.tensor(1.3)),
        )

    def forward(self, x):
        x = self.norm(F.hardswish(self.first(x)))
        y = F.max_pool2d(self.slopes(self.depthwise(x)), 2) * self.gain
        y = F.interpolate(F.gelu(y), size=x.shape[2:], mode="bilinear")
        return F.log_softmax(self.spread(torch.cat([x, y], 1)), 1)


class Transcriber(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = (
            torch.nn.Conv1d(3, 8, 3, padding=2, dilation=2),
            torch.nn.LayerNorm(8),
        )
        self.lstm = torch.nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True)
        self.gru, self.last = torch.nn.GRU(8, 8, batch_first=True), torch.nn.Linear(8, 24)

    def forward(self, x):
        x = self.norm(F.silu(self.first(x)).transpose(1, 2))
        x = self.gru(self.lstm(x)[0])[0]
        heads = self.last(x).reshape(x.shape[0], -1, 3, 2, 4).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(*heads.unbind(0)).mean(2)


def exported(theirs, x, path, **options):
    if options.get("dynamo", True):
        pytest.importorskip("onnxscript")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(theirs, (torch.tensor(x),), path, verbose=False, **options)
    return cfund.onnx.load(path)


def assert_same_gradients(model, theirs, x):
    expected = theirs(tensor := torch.tensor(x, requires_grad=True))
    expected.backward(torch.tensor(dy := normal(*expected.shape)))
    y, backward = model.vjp(x)
    dx, grads = backward(dy)
    assert_agree([y, model(x), dx], [expected.detach().numpy()] * 2 + [tensor.grad.numpy()])
    assert grads.keys() == dict(theirs.named_parameters()).keys()
    scale = max(np.abs(gradient).max() for gradient in grads.values())
    for name, parameter in theirs.named_parameters():
        np.testing.assert_allclose(grads[name], parameter.grad, 1e-4, 1e-5 * scale)


@pytest.mark.parametrize(("kind", "shape"), [(Segmenter, (3, 12, 16)), (Transcriber, (3, 9))])
@pytest.mark.parametrize("opset", [14, 17, None], ids=["14", "17", "dynamo"])
def test_gradients_are_pytorchs(kind, shape, opset, tmp_path):
    torch.manual_seed(0)
    theirs, x, path = kind().eval(), normal(2, *shape), tmp_path / "model.onnx"
    for parameter in theirs.parameters():  # Exporters merge equal tensors.
        parameter.data += 0.1 * torch.randn_like(parameter)
    # Unfolded, the weights keep their names and shapes.
    if opset:
        options = {"opset_version": opset, "do_constant_folding": False, "dynamo": False}
        options |= {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
    else:
        options = {"optimize": False}
    model, x = exported(theirs, x, path, **options), normal(3 if opset else 2, *shape)
    assert not any("NumPy" in name for name in kernels(model, x))
    assert_same_gradients(model, theirs, x)


class Warper(torch.nn.Module):
    """It reads and writes at places that its data decides."""

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Conv2d(3, 4, 3, padding=1)

    def forward(self, x):
        x = self.first(x)
        grid = F.affine_grid(x[:, :2, 0, :3], x.shape, False) + x[:, 2:].permute(0, 2, 3, 1)
        parts = [
            F.grid_sample(x, grid, mode, padding, align_corners=(i + k) % 2 == 0)
            for i, mode in enumerate(["bilinear", "nearest", "bicubic"])
            for k, padding in enumerate(["zeros", "border", "reflection"])
        ]
        parts.append(F.fold(F.unfold(x, 3, 1, 1, 2) ** 2, x.shape[2:], 3, 1, 1, 2))
        parts.append(F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2))
        parts.append(torch.fft.irfft(torch.fft.rfft(x) * x[..., :5]))
        parts += [x.scatter_reduce(2, (x > 0).long(), x.sin(), kind) for kind in ("sum", "amax")]
        return torch.stack(parts)


def test_gradients_through_places_that_are_data(tmp_path):
    torch.manual_seed(0)
    theirs, x = Warper().eval(), normal(2, 3, 6, 8)
    assert_same_gradients(exported(theirs, x, tmp_path / "model.onnx"), theirs, x)


@pytest.mark.parametrize("dynamo", [False, True])
def test_equal_weights_train_apart(dynamo, tmp_path):
    torch.manual_seed(0)
    nn, shared = torch.nn, torch.nn.LayerNorm(6)
    layers = [nn.BatchNorm1d(3), nn.Tanh(), nn.BatchNorm1d(3), nn.LayerNorm(6), nn.Tanh()]
    theirs, x = nn.Sequential(*layers, shared, nn.Tanh(), shared).eval(), normal(2, 3, 6)
    model = exported(theirs, x, tmp_path / "model.onnx", dynamo=dynamo)
    y, backward = model.vjp(x)
    theirs(torch.tensor(x)).backward(torch.tensor(y))
    # Of a shared layer's two names, the exporters keep either.
    grads = {name.replace("7.", "5."): gradient for name, gradient in backward(y)[1].items()}
    assert grads.keys() == dict(theirs.named_parameters()).keys()
    for name, parameter in theirs.named_parameters():
        np.testing.assert_allclose(grads[name], parameter.grad, 1e-3, 1e-4)


class Normalising(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("shift", "scale", "feature_mean", "running_var", "pe"):
            self.register_buffer(name, torch.rand(3, 1) + 1)
        self.register_buffer("unsaved", torch.rand(3, 1), persistent=False)
        self.first, self.plain = torch.nn.Conv1d(3, 3, 1), torch.rand(3, 1)
        self.positions = torch.nn.Parameter(torch.rand(3, 6))

    def forward(self, x):
        x = self.first((x + self.shift).tanh() * self.scale.view(1, 3, 1))
        x = (x - self.feature_mean) * self.running_var + self.pe + self.positions
        return x * self.unsaved + self.plain


@pytest.mark.parametrize("folds", [False, True])
def test_buffers_that_the_older_exporter_does_not_mark_stay_as_they_are(folds, tmp_path):
    theirs, x = torch.nn.Sequential(Normalising()).eval(), normal(2, 3, 6)
    model = exported(theirs, x, tmp_path / "model.onnx", dynamo=False, do_constant_folding=folds)
    assert_same_gradients(model, theirs, x)
    assert "0.pe" not in model.freeze().unfreeze("0.*").parameters()
    y, backward = model.unfreeze("0.pe").cut().vjp(x)
    assert_agree(backward(y)[1]["0.pe"], [(y * theirs[0].unsaved.numpy()).sum((0, 2))[:, None]])


class Folded(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.GroupNorm(2, 4), torch.nn.GroupNorm(1, 4)
        self.token = torch.nn.Parameter(torch.randn(4))
        self.register_buffer("positions", torch.randn(20))

    def forward(self, x):
        x = torch.cat([self.token.expand(2, 4)[..., None], x], 2) + self.positions[:7]
        return self.second(self.first(x).sin()) * torch.arange(7)


def test_a_folded_tensor_trains_if_a_parameter_went_into_it(tmp_path):
    model = exported(Folded().eval(), normal(2, 4, 6), tmp_path / "model.onnx")
    assert sorted(x.shape for x in model.parameters().values()) == [(2, 4, 1)] + [(4, 1)] * 4
