import numpy as np
import pytest

from cfund.causal._models import regression
from cfund.causal._models.design import Design
from cfund.causal._models.terms import plain_terms


def test_the_loss_keeps_its_digits_where_classes_separate():
    """Newton's method compares losses, and would halve its step for ever on their rounding."""
    rng = np.random.default_rng(0)
    x = np.maximum(rng.normal(size=4000), 0)
    y = (x > 0) | (rng.random(4000) < 0.4)
    design = Design(plain_terms({"x": x}, centred=False), 4000)
    loss, _, _ = regression._derivatives(design, y[None], np.ones(4000), np.array([[-0.4, 1e9]]))
    logits = 1e9 * x - 0.4
    assert loss == pytest.approx(np.logaddexp(0, np.where(y, -logits, logits)).sum(), rel=1e-13)
