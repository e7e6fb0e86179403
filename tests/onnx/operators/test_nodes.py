"""ONNX's own tests of its operators: each is right or refused, and nearly all are right."""

import functools
import warnings

import numpy as np
import pytest

import cfund.onnx
from cfund.onnx._operators.table import OPERATORS
from cfund.onnx._reading import SPELT_OUT

onnx = pytest.importorskip("onnx")

RANDOM = ("RandomUniformLike", "RandomNormalLike")
KNOWN = {*OPERATORS, *SPELT_OUT, "Constant"} - set(RANDOM)


def operators(graph):
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from operators(attribute.g)


def is_supported(x):
    return isinstance(x, np.ndarray | np.generic) and x.dtype.char in "?bBhHiIlLqQfd"


@functools.cache
def outcomes():
    """Return "right", "refused" or what is wrong, for each case, and whether its dtypes count."""
    from onnx.backend.test.case import node

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = node.collect_testcases(None)
    found = {}
    for case in cases:
        if KNOWN.issuperset(operators(case.model.graph)):
            inputs, outputs = (
                [onnx.numpy_helper.to_array(x) if type(x) is onnx.TensorProto else x for x in side]
                for side in case.data_sets[0]
            )
            counts = all(map(is_supported, [*inputs, *outputs]))
            found[case.name] = outcome(case, inputs, outputs), counts
    return found


def outcome(case, inputs, outputs):
    try:
        model = cfund.onnx.load(case.model)
        inputs = list(map(np.asarray, inputs))
        for results in (model(*inputs), model.forward(*inputs)):
            results = results if isinstance(results, tuple) else [results]
            for got, want in zip(results, outputs, strict=True):
                assert (got.shape, got.dtype) == (want.shape, want.dtype)
                np.testing.assert_allclose(got, want, case.rtol, max(case.atol, 1e-6))
    except NotImplementedError:
        return "refused"
    except Exception as error:
        return repr(error)
    return "right"


def test_none_is_wrong():
    wrong = {name: x for name, (x, _) in outcomes().items() if x not in ("right", "refused")}
    assert not wrong


def test_nearly_all_in_supported_dtypes_are_right():
    results = [result for result, counts in outcomes().values() if counts]
    assert len(results) > 800
    assert results.count("right") >= 0.95 * len(results)
