import subprocess
import sys

import pytest

import cfund


@pytest.mark.parametrize("name", ["bayes", "causal", "nn", "onnx"])
def test_a_subpackage_is_imported_on_first_use(name):
    script = f"""
import sys, cfund
assert "cfund.{name}" not in sys.modules and "{name}" in dir(cfund)
assert cfund.{name} is sys.modules["cfund.{name}"]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_other_names_are_missing_attributes():
    with pytest.raises(AttributeError, match="no attribute 'casual'"):
        cfund.casual  # noqa: B018


def test_loading_and_running_a_model_imports_only_numpy_and_the_standard_library(tmp_path):
    script = """
import sys
before = set(sys.modules)
import numpy as np
from cfund import nn
rarely_needed = {"cfund._signal", "cfund.nn._train.fit", "cfund.nn._io"}
assert not rarely_needed & sys.modules.keys()
model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Transpose(1, 2), nn.GRU(4, 3, batch_first=True))
nn.save(model, sys.argv[1])
nn.load(model, sys.argv[1])
x = np.ones((2, 2, 8))
assert np.array_equal(model(x), nn.predict(model, x))
# Cython's runtime makes modules that have no file.
new = [name for name in sys.modules.keys() - before if hasattr(sys.modules[name], "__file__")]
packages = {name.partition(".")[0] for name in new} - sys.stdlib_module_names
assert packages == {"cfund", "numpy"}, packages
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.npz"], check=True)


@pytest.mark.parametrize("package", [cfund, cfund.nn])
def test_every_exported_name_is_listed_and_can_be_had(package):
    for name in package.__all__:
        assert name in dir(package)
        assert getattr(package, name) is not None
