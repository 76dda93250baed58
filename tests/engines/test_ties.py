"""A query whose least margin is 0 ends without a search, and one near it keeps its verdict."""

import numpy as np
import pytest

import starreach as sr
from starreach.engines.query import TIE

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
