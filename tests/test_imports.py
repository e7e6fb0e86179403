"""Imports go one way, from the packages that users call down to the kernels."""

import ast
import functools
import graphlib
from pathlib import Path

import cfund

ROOT = Path(cfund.__file__).parent
LEVELS = {"_core": 1, "_ops": 2, "_time": 3, "_compile": 3, "nn": 4, "onnx": 5}


@functools.cache
def imports():
    """Map each module to those of cfund that it imports, also under TYPE_CHECKING."""
    files = {
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in ROOT.rglob("*.py")
    }
    found = {name: set() for name in files}
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                members = {f"{node.module}.{alias.name}" for alias in node.names}
                found[name] |= members & files.keys() or {node.module} & files.keys()
    # `from package import extension` names no Python module.
    return {name: targets - {"cfund"} for name, targets in found.items()}


def test_no_modules_import_each_other():
    order = list(graphlib.TopologicalSorter(imports()).static_order())
    assert order.index("cfund._core.op") < order.index("cfund.nn._module")


def test_no_package_imports_a_higher_one():
    def level(module):
        return LEVELS.get(module.split(".")[1])

    upwards = [
        (name, target)
        for name, targets in imports().items()
        for target in targets
        if "." in name and level(name) and (level(target) or 0) > level(name)
    ]
    assert upwards == []
