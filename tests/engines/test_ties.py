"""A query whose least margin is 0 ends without a search, and one near it keeps its verdict."""

import numpy as np
import pytest
from onnx import helper
from onnx.numpy_helper import from_array

import starreach as sr
from starreach.engines.query import TIE
from tests.campaign.files import runner

RNG = np.random.default_rng(0)
HIDDEN, ROW, X = sr.Dense(RNG.normal(size=(8, 6))), RNG.normal(size=8), RNG.normal(size=6)
PAIR = sr.Sequential(sr.Activation("tanh"), sr.Dense(np.eye(2)))


def row(model, x, eps):
    data = sr.Dataset([x], [0])
    return sr.verify(model, data, sr.Linf(eps), classes=range(model(x).size), timeout=100).rows[0]


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize(
    "head",
    [
        [sr.Dense([ROW, ROW, -ROW], [50, 50, -50])],
        [sr.Dense([ROW, -ROW], [-50, -50]), sr.Activation("relu")],
    ],
    ids=["equal rows", "saturated"],
)
def test_scores_that_tie_everywhere(activation, head):
    found = row(sr.Sequential(HIDDEN, sr.Activation(activation), *head), X, 0.1)
    assert (found.verdict, found.stage, found.note) == ("unknown", "attack", TIE)
    assert found.draws > 900


@pytest.mark.parametrize(
    ("eps", "verdict", "note"),
    [(0.5 - 1e-9, "verified", ""), (0.5, "unknown", TIE), (0.5 + 1e-9, "falsified", "")],
)
def test_scores_that_tie_at_a_corner(eps, verdict, note):
    found = row(PAIR, [1.0, 0.0], eps)
    assert (found.verdict, found.note) == (verdict, note)


def test_a_tie_with_one_rival_does_not_hide_a_counterexample_with_another():
    model = sr.Sequential(sr.Activation("tanh"), sr.Dense([[1, 0], [1, 0], [0, 1]]))
    assert row(model, [1.0, 0.0], 0.6).verdict == "falsified"


def test_a_dip_that_float64_can_show_is_no_tie():
    """The scores are equal but for a corner, which neither a draw nor a gradient finds."""
    signs = RNG.choice([-1.0, 1.0], 40)
    corner = sr.Dense([signs], [-39]), sr.Activation("relu")
    model = sr.Sequential(*corner, sr.Dense([[0], [1e-7]], [50, 50]))
    assert row(model, np.zeros(40), 1).verdict == "falsified"


def test_a_tie_in_a_large_output_does_not_hide_a_failure_in_a_small_one():
    """The room for the large output's rounding puts its margin under the small one's."""
    weight = np.float32([[0], [1e-6]] * RNG.choice([-1, 1], 40))
    ports = [[helper.make_tensor_value_info(n, 1, [1, size])] for n, size in (("x", 40), ("y", 2))]
    stored = [from_array(weight, "w"), from_array(np.float32([100, 1e-4]), "b")]
    node = helper.make_node("Gemm", ["x", "w", "b"], ["y"], transB=1)
    graph = helper.make_graph([node], "two scales", *ports, stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    below = sr.Property(-np.eye(2), np.array([100.0001, 1.39e-4]), np.arange(2))
    found = sr.verify(model, sr.Dataset([np.zeros(40)]), sr.Linf(1), prop=below).rows[0]
    assert (found.verdict, found.stage) == ("falsified", "attack")


@pytest.mark.parametrize("number", [3358, 8487, 8900])
def test_a_vnnlib_search_goes_on_beside_a_tie(number):
    """These files of the campaign have witnesses within rounding of a point that is none."""
    tally = runner.run(0, [number])
    assert tally.findings == []
    assert tally.answers["vnnlib", True, "sat"] + tally.answers["vnnlib", True, "timeout"] == 1
