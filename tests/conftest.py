import itertools
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

os.environ["MPLBACKEND"] = "Agg"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    """Layers made without ``rng=`` still differ from each other, but not from run to run."""
    make, seeds = np.random.default_rng, itertools.count(1000)
    monkeypatch.setattr(
        np.random, "default_rng", lambda seed=None: make(next(seeds) if seed is None else seed)
    )


@pytest.fixture(scope="session")
def shared():
    """The folder of public data sets beside the checkout. Tests that read it skip without it."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("no public data beside the checkout")
    return folder
