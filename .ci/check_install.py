"""Check an installed cfund in an environment that has NumPy and nothing else."""

import sys
import tempfile
from pathlib import Path

import numpy as np

ALREADY_IMPORTED = set(sys.modules)

import cfund  # noqa: E402
from cfund import nn  # noqa: E402


def new_model(seed):
    """Return a convolution and an LSTM over (N, 2, steps)."""
    rng = np.random.default_rng(seed)
    return nn.Sequential(
        nn.Conv1d(2, 8, 3, rng=rng),
        nn.ReLU(),
        nn.Transpose(),
        nn.LSTM(8, 4, batch_first=True, rng=rng),
    )


imported = {name.partition(".")[0] for name in sys.modules.keys() - ALREADY_IMPORTED}
others = imported - {"cfund", "numpy", *sys.stdlib_module_names}
assert all("cython" in name for name in others), others  # Cython's runtime lists itself.

package = Path(cfund.__file__).parent
assert (package / "py.typed").exists()
for extension in [*package.glob("*.so"), *package.glob("*.pyd")]:
    assert (package / f"{extension.name.partition('.')[0]}.pyi").exists(), extension

x = np.random.default_rng(0).standard_normal((3, 2, 20), np.float32)
saved, loaded = new_model(1), new_model(2)
with tempfile.TemporaryDirectory() as folder:
    nn.save(saved, Path(folder, "model.npz"))
    nn.load(loaded, Path(folder, "model.npz"))
assert np.array_equal(loaded(x), saved(x))

conv = loaded[0]
windows = np.lib.stride_tricks.sliding_window_view(x, 3, axis=2)
expected = np.einsum("nctk,ock->not", windows, conv.weight) + conv.bias[:, None]
assert np.allclose(conv(x), expected, atol=1e-5)
print("A model loads and runs:", cfund.info())
