"""Sets of parameters in front of a program, against the graph at points of the set."""

import numpy as np
import pytest

import starreach as sr
from starreach.base.clock import Deadline
from starreach.engines.branching.input_splitting import InputSplitting
from starreach.engines.branching.strategy import doublings_left
from starreach.engines.decide import decide
from starreach.engines.domains.zonotope.passes import ZonotopePass
from starreach.engines.parameterisation import composed
from starreach.engines.problem import Problem
from starreach.engines.query import Query
from starreach.engines.reach import reach
from starreach.engines.settings import METHODS, Settings
from starreach.ir.lowering import lower
from starreach.perturbations.inputs import InputSet, Limits
from starreach.properties.linear import Property
from starreach.sets.box import Box
from tests.networks import around, log_bands, lstm, points, traced


def few(graph, k, size, noise=0.0, **options):
    basis = size * np.random.default_rng(k).normal(size=(k, *graph.input_shape))
    return InputSet(around(graph, noise), Box(-np.ones(k), np.ones(k)), basis, **options)


def drawn(inputs, count=300):
    theta = points(inputs.parameters, count)
    return theta, np.tensordot(theta, inputs.basis, 1) + points(inputs.offset, count)[::-1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("k", "noise"), [(1, 0.0), (2, 0.003), (4, 0.0), (7, 0.0)])
def test_each_output_is_its_form_at_the_parameters_and_their_products(k, noise, dtype):
    graph = log_bands()
    inputs = few(graph, k, 0.1 / k, noise)
    front = composed(lower(graph), inputs, "real")
    forward = ZonotopePass(front.program, front.box, dtype=dtype)
    assert forward.run()
    rows, v = forward.rows(forward.packed.outputs), forward.state.values[forward.packed.outputs]
    theta, x = drawn(inputs)
    pairs = [(i, j) for i in range(k) for j in range(i, k)] if k <= 4 else []
    products = [theta[:, i] * theta[:, j] * (1 + (i == j)) - (i == j) for i, j in pairs]
    known = np.column_stack([theta, *products])
    off = graph.evaluate(x).reshape(len(x), -1) - v["centre"] - known @ rows[:, : known.shape[1]].T
    rest = np.abs(rows[:, known.shape[1] :]).sum(axis=1) + v["error"]
    assert (np.abs(off) <= rest + 1e-12).all()
    if pairs and not noise:  # most of the curvature is shared
        assert np.median(rest / np.abs(rows[:, k : known.shape[1]]).sum(axis=1)) < 0.5


def test_a_star_through_band_energies_is_seen_by_its_variables():
    graph = log_bands()
    inputs = few(graph, 2, 0.1)
    centre, basis = inputs.offset.lower, inputs.basis
    low, high = reach(graph, sr.Star(centre, basis.T), Settings("star")).bounds()
    y = graph.evaluate(drawn(inputs)[1])
    assert ((low <= y) & (y <= high)).all()
    assert (high - low).sum() < 1.1 * np.ptp(y, axis=0).sum()


@pytest.mark.parametrize("method", [m for m in METHODS if m not in ("interval", "deeppoly")])
def test_a_constraint_proves_what_its_box_does_not(method):
    graph, square = traced((2,), lambda x: x.linear(np.ones((1, 2)))), Box(-np.ones(2), np.ones(2))
    limits = Limits(np.ones((1, 2)), np.ones(1))
    inputs = InputSet(Box(np.zeros(2), np.zeros(2)), square, np.eye(2), limits=limits)

    def under(level):
        prop = Property(-np.ones((1, 1)), np.array([level]), np.zeros(1, int))
        query = Query(graph, inputs, prop, lambda x: x.sum() >= level, np.float64)
        return decide(query, Settings(method, timeout=5))

    assert under(1.01).verdict == "verified"
    assert under(0.99).margin_lower <= -0.01
    assert method != "auto" or under(0.99).counterexample.sum() >= 0.99


@pytest.mark.parametrize("free", [[0, 1], [4, 13, 14]], ids=["first step", "later steps"])
def test_halving_drops_no_violating_point(free):
    """One kept violation stops a proof, so verdicts alone would not show that others were lost."""
    graph = lstm(gain=2.5)
    box = around(graph, np.isin(np.arange(15), free).reshape(5, 3) * 1.0)
    x = box.lower + (box.upper - box.lower) * np.random.default_rng(0).random((3000, 5, 3))
    y = graph.evaluate(x)[:, :2]
    level = np.quantile(y, 0.05, axis=0)
    prop = Property(np.eye(2, 3), -level, np.arange(2))
    problem = Problem(lower(graph), Box(box.lower.ravel(), box.upper.ravel()), prop, Settings())
    tree, theta = InputSplitting(problem, problem.free, 0.1), x.reshape(len(x), -1)[:, free]
    progress = tree.roots(np.full(2, -np.inf), Deadline())
    queue, closed = progress.open, progress.closed
    for _ in range(40):
        progress = tree.explore([queue.pop(0)], 0.0, Deadline())
        queue, closed = queue + progress.open, np.minimum(closed, progress.closed)
    covered = y - level >= closed
    assert closed.min() > 0
    for branch in queue:
        sides = branch.content.sides
        inside = ((sides["lower"] <= theta) & (theta <= sides["upper"])).all(axis=1)
        covered[inside] |= branch.lower <= (y - level)[inside]
    assert covered.all()


def test_the_forecast_follows_what_splits_gain():
    """A root that lacks 8 bits, after four levels of splits that each gain one, or a quarter."""
    assert doublings_left(8.0, np.full(16, 4.0), 31) == pytest.approx(8, abs=0.7)
    assert doublings_left(8.0, np.full(16, 7.0), 31) > 25
