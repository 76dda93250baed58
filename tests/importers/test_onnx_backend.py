"""The `onnx` package's own test cases, with the first input variable and the rest constant."""

import re
import warnings

import numpy as np
import onnx
import pytest

import starreach as sr
from starreach.importers.onnx.operators import OPERATORS

FAMILIES = "LSTM GRU RNN Conv ConvTranspose MaxPool AveragePool GlobalAveragePool GlobalMaxPool"


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def results(cases, ops):
    """For each output of each one-node case of these operators: None, or why it was refused."""
    for case in cases:
        graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
        if len(graph.node) != 1 or graph.node[0].op_type not in ops or not inputs:
            continue
        x = inputs[0]
        if not all(isinstance(v, np.ndarray | np.generic) for v in (*inputs, *outputs)):
            continue
        if x.dtype not in (np.float32, np.float64) or not x.size or not np.isfinite(x).all():
            continue
        for value, expected in zip(graph.output, outputs, strict=True):
            proto = onnx.ModelProto.FromString(case.model.SerializeToString())
            for other, array in zip(graph.input[1:], inputs[1:], strict=True):
                proto.graph.initializer.append(
                    onnx.numpy_helper.from_array(np.asarray(array), other.name)
                )
            del proto.graph.input[1:], proto.graph.output[:]
            proto.graph.output.append(value)
            try:
                found = sr.load_model(proto, x).evaluate(x)
            except sr.InputError as error:
                yield graph.node[0].op_type, str(error)
            else:
                assert found.shape == expected.shape, case.name
                np.testing.assert_allclose(found, expected, 2e-3, 1e-4, err_msg=case.name)
                yield graph.node[0].op_type, None


@pytest.mark.parametrize("op", FAMILIES.split())
def test_recurrent_convolution_and_pooling_cases_match_or_are_refused_by_name(cases, op):
    refusals = [refusal for _, refusal in results(cases, [op])]
    assert refusals.count(None) >= 0.8 * len(refusals) > 0
    for refusal in filter(None, refusals):
        assert re.match(f"{op} node '.*': (its output|onnxruntime and the ONNX standard)", refusal)


def test_no_case_of_another_operator_gives_a_wrong_value(cases):
    others = set(OPERATORS) - set(FAMILIES.split())
    matched = {op for op, refusal in results(cases, others) if refusal is None}
    assert len(matched) >= 70
