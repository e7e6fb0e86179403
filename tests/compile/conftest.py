import pytest

from cfund._compile import plans, recomputing


@pytest.fixture(autouse=True)
def _refined_at_the_second_call(monkeypatch):
    """So two calls reach both the first plan and the final one."""
    monkeypatch.setattr(plans, "_CALLS_TO_REFINE", 2)


@pytest.fixture(autouse=True)
def _small_values_are_recomputed_too(monkeypatch):
    monkeypatch.setattr(recomputing, "_SMALLEST_BYTES", 0)
