import subprocess
import sys

import pytest

import cfund


@pytest.mark.parametrize("name", ["bayes", "causal", "nn"])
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
