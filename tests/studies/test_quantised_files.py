"""Quantised TFLite files whose runtime does what the plain formula for their codes does not."""

import numpy as np
import pytest

import starreach as sr
from tests.importers.tflite_files import Graph, options, run

pytestmark = pytest.mark.filterwarnings("ignore:the data has no labels")
CODES = {"dtype": "int8", "quantisation": (0.5, 0)}


def scored(graph, codes, weights, path):
    """Class 0 has the score 0.25, and class 1 a weighted sum of the dequantised values."""
    weight = np.array([0 * weights, weights])
    return graph.save(path, graph.dense(graph.op("DEQUANTIZE", [codes]), weight, [0.25, 0]))


def test_equal_values_that_a_transpose_moves_apart_may_get_two_codes(tmp_path):
    graph = Graph()
    moved = graph.op("TRANSPOSE", [graph.input((1, 10, 2)), [0, 2, 1]])
    weights = np.eye(20)[16] - np.eye(20)[10]
    path = scored(graph, graph.op("QUANTIZE", [moved], **CODES), weights, tmp_path / "m.tflite")
    if not run(path, [np.tile([0, 0.25], 10)], "optimised").argmax():
        pytest.skip("this processor's quantiser rounds every tie in one way")
    sets = [sr.Bias(eps, features=[1]) for eps in (0.2, 0.4)]
    short, past = sr.verify(path, [np.zeros((10, 2))], sets, layout="btf", timeout=60).rows
    assert (short.verdict, past.verdict) == ("verified", "falsified")


@pytest.mark.parametrize(("move", "has_codes"), [("RESHAPE", True), ("GATHER", False)])
def test_a_value_that_is_quantised_in_two_places_has_no_one_code(tmp_path, move, has_codes):
    graph = Graph()
    x = graph.input((1, 20))
    given = {"RESHAPE": ([x, [1, 20]],), "GATHER": ([x, [0] * 20], options("Gather", axis=1))}
    both = [graph.op("QUANTIZE", [y], **CODES) for y in (x, graph.op(move, *given[move]))]
    total = graph.op("ADD", both, options("Add"), **CODES)
    model = sr.load_model(scored(graph, total, np.ones(20), tmp_path / "m.tflite"))
    assert (model.quantiser is not None) == has_codes


def test_a_variable_that_only_a_branch_reads_is_refused(tmp_path):
    graph, handle = Graph(), options("VarHandle", container="", sharedName="total")
    x, start, branch = graph.input((1, 2)), Graph(graph), Graph(graph)

    def variable(where):
        return where.op("VAR_HANDLE", [], handle, dtype="resource")

    start.op("ASSIGN_VARIABLE", [variable(start), np.zeros((1, 2))], outputs=0)
    graph.op("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=start.index), outputs=0)
    terms = [branch.input((1, 2)), branch.op("READ_VARIABLE", [variable(branch)], shape=(1, 2))]
    branch.raw.outputs = [branch.op("ADD", terms, options("Add"), shape=(1, 2))]
    choice = options("If", thenSubgraphIndex=branch.index, elseSubgraphIndex=branch.index)
    y = graph.op("IF", [[True], x], choice, shape=(1, 2))
    graph.op("ASSIGN_VARIABLE", [variable(graph), y], outputs=0)
    path = graph.save(tmp_path / "m.tflite", y)
    assert run(path, np.ones((2, 2)))[:, 0, 0].tolist() == [1, 2]
    with pytest.raises(sr.UnsupportedError, match="state inside a loop or a branch"):
        sr.load_model(path)


@pytest.mark.parametrize(("value", "verdict"), [(1e3, "verified"), (1e9, "falsified")])
def test_a_value_that_overflows_the_quantiser_is_not_taken_to_saturate(tmp_path, value, verdict):
    graph = Graph()
    codes = graph.op("QUANTIZE", [graph.input((1, 3, 1))], **CODES)
    path = scored(graph, codes, np.ones(3), tmp_path / "m.tflite")
    if run(path, [[1.08e9] * 3], "reference").argmax():
        pytest.skip("this processor's cast saturates")
    sample, bias = np.full((3, 1), value), sr.Bias(0.075 * value)
    (row,) = sr.verify(path, [sample], bias, layout="btf", timeout=60).rows
    assert row.verdict == verdict
