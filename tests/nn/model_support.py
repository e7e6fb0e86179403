"""References for whole models: finite differences, and the same weights in PyTorch."""

import numpy as np
from numpy.testing import assert_allclose

from cfund import nn
from cfund.nn._slots import slots

F64 = {"dtype": np.float64, "rng": 0}


class Custom(nn.Module):
    """A module from a function of (self, *inputs), and its attributes."""

    def __init__(self, function, **attributes):
        self._function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *inputs):
        return self._function(self, *inputs)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def assert_same(result, expected, tolerance=1e-11):
    assert np.shape(result) == np.shape(expected)
    assert_allclose(result, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def randomize(model):
    """Move every array off its initial value, which for BatchNorm would hide mistakes."""
    rng = np.random.default_rng(1)
    state = {
        name: slot.value + rng.uniform(0, 0.3, slot.value.shape)
        for name, slot in slots(model).items()
        if slot.value.dtype.kind == "f" and slot.value.ndim == 1
    }
    model.load_state_dict(state, strict=False)
    return model


def widened(model):
    """Turn a model to float64, where its class has no ``dtype=``."""
    for slot in slots(model).values():
        if slot.value.dtype.kind == "f":
            slot.replace(slot.value.astype(np.float64))
    for module in model.named_modules().values():
        if "dtype" in vars(module):
            module.dtype = np.dtype(np.float64)
    return model


def assert_gradients(model, x, **options):
    """Check `vjp` against central differences, along a random direction for each array."""
    y, backward = model.vjp(x, **options)
    dy = normal(*y.shape, seed=1)
    dx, grads = backward(dy)
    parameters = model.parameters()
    assert list(grads) == list(parameters)

    def loss(name, value):
        if name is None:
            return np.vdot(model.vjp(value, **options)[0], dy)
        model.load_state_dict({name: value}, strict=False)
        return loss(None, x)

    for name, gradient in {None: dx, **grads}.items():
        value = parameters.get(name, x)
        if value.dtype.kind == "f":
            step = 1e-6 * normal(*value.shape, seed=2)
            change = (loss(name, value + step) - loss(name, value - step)) / 2
            loss(name, value)
            assert gradient.shape == value.shape
            assert_allclose(np.vdot(gradient, step), change, rtol=1e-6, atol=1e-13, err_msg=name)


def assert_matches_torch(model, reference, x):
    """Load the weights into PyTorch's `reference`, and compare a training pass and inference."""
    import torch

    reference.double().load_state_dict({k: torch.tensor(v) for k, v in model.state_dict().items()})
    tensor = torch.tensor(x, requires_grad=x.dtype.kind == "f")
    expected = reference(tensor)
    dy = normal(*expected.shape, seed=1)
    expected.backward(torch.tensor(dy))
    y, backward = model.vjp(x)
    dx, grads = backward(dy)

    assert_same(y, expected.detach().numpy())
    if tensor.requires_grad:
        assert_same(dx, tensor.grad.numpy())
    trained = {k: p.grad.numpy() for k, p in reference.named_parameters() if p.requires_grad}
    assert list(grads) == list(trained)
    for name, gradient in trained.items():
        assert_same(grads[name], gradient, 1e-10)
    assert list(model.state_dict()) == list(reference.state_dict())
    for name, array in reference.state_dict().items():
        assert_same(model.state_dict()[name], array.numpy())
    assert_same(model(x), reference.eval()(tensor).detach().numpy())
