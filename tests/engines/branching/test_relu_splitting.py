from dataclasses import replace
from fractions import Fraction
from functools import cache

import numpy as np
import pytest

import starreach as sr
from starreach.base.clock import Deadline
from starreach.engines.branching import driver, selection
from starreach.engines.branching import relu_splitting as relu
from starreach.engines.branching import relu_splitting_kernel as relu_kernel
from starreach.engines.branching.relu_splitting_lp import LpReluSplitting
from starreach.engines.decide import decide
from starreach.engines.domains import star_lp
from starreach.engines.domains.relu import substitution
from starreach.engines.domains.relu.network import network_of
from starreach.engines.methods import METHODS as TABLE
from starreach.engines.reach import reach
from starreach.engines.settings import METHODS, Settings
from starreach.ir.lowering import lower
from starreach.properties.linear import Property
from starreach.relaxations.functions import Fn
from starreach.sets.box import Box
from tests.networks import around, eager_workers, heuristics, lstm, points, problem, query, traced

BOX = Box(np.array([-1.0, -0.5, 0.25, 0.0]), np.array([1.0, 1.5, 0.25, 1.0]))
CUBE = sr.Star.from_bounds(BOX.lower, BOX.upper)
KINDS = {
    "relu": lambda z, big: big(z, 0 * z),
    "leaky": lambda z, big: big(z, -0.3 * z),
    "clip": lambda z, big: -big(-big(z, 0 * z - 0.2), 0 * z - 0.5),
    "maximum": lambda z, big: big(z, z[::-1] + 0.1),
}
NATIVE = {
    "relu": lambda z: z.relu(),
    "leaky": lambda z: z.apply(Fn.LEAKY_RELU, -0.3),
    "clip": lambda z: z.apply(Fn.CLIP, -0.2, 0.5),
    "maximum": lambda z: z.maximum(z[::-1] + 0.1),
}


def weights(seed, width):
    rng = np.random.default_rng(seed)
    shapes = [(width, 4), (width, width), (3, width)]
    return [(rng.normal(size=s) / s[1] ** 0.5, rng.normal(size=s[0]) / 4) for s in shapes]


@cache
def network(kind, seed=0, width=6):
    """Two hidden layers, with a skip connection around the second."""
    first, second, last = weights(seed, width)

    def build(x):
        h = NATIVE[kind](x.linear(*first))
        return (NATIVE[kind](h.linear(*second)) + h).linear(*last)

    return traced((4,), build)


def milp(kind, objective, seed=0, width=6):
    """The least value of objective(y) on BOX, with a binary for each maximum."""
    import cvxpy as cp

    x = cp.Variable(4, bounds=[-2, 2])
    rules = [x >= BOX.lower, x <= BOX.upper]

    def big(a, b):
        m, pick = cp.Variable(width, bounds=[-99, 99]), cp.Variable(width, boolean=True)
        rules.extend([m >= a, m >= b, m <= a + 30 * pick, m <= b + 30 * (1 - pick)])
        return m

    (w1, b1), (w2, b2), (w3, b3) = weights(seed, width)
    h = KINDS[kind](w1 @ x + b1, big)
    y = w3 @ (KINDS[kind](w2 @ h + b2, big) + h) + b3
    options = {"mip_rel_gap": 0, "mip_abs_gap": 0, "mip_feasibility_tolerance": 1e-9}
    return cp.Problem(cp.Minimize(objective(y)), rules).solve(solver="HIGHS", **options)


@pytest.fixture(params=["boxes", "neurons", "lp"])
def one_search(request, monkeypatch):
    """Only one kind of search gets a turn, and random probes cannot do its work."""
    monkeypatch.setattr(
        relu, "try_points", lambda net, x, low: relu_kernel.try_points(net, x[:1], low)
    )

    def only(problem, deadline):
        walk = star_lp.walk_for(problem, deadline)
        if request.param == "lp":
            return [LpReluSplitting(walk, problem)]
        built, boxes = network_of(walk, problem.prop), request.param == "boxes"
        return [relu.ReluSplitting(*built, problem.box, boxes, 1.0), LpReluSplitting(walk, problem)]

    monkeypatch.setattr(selection, "_relu_strategies", only)
    with heuristics(least_strategy_share=1e-6, forecast_power=0, lp_prior=1e-12):
        yield


def searched(q, timeout=100, **options):
    return decide(q, Settings("exact-star", timeout, **options), TABLE["auto"].stages[-1:])


@pytest.mark.parametrize("kind", KINDS)
def test_reach_matches_a_milp(kind):
    graph = network(kind, width=4)
    union = reach(graph, CUBE, Settings("exact-star", timeout=100))
    assert union.exact
    direction = np.array([1.0, -2.0, 0.5])
    truth = [s * milp(kind, lambda y, s=s: s * direction @ y, width=4) for s in (1, -1)]
    np.testing.assert_allclose(np.ravel(union.affine_map([direction]).bounds()), truth, atol=1e-7)
    assert all(y in union for y in graph.evaluate(points(BOX, 6)))


def test_every_point_of_the_union_is_an_output():
    graph = network("relu", width=4)
    for star in reach(graph, CUBE, Settings("exact-star", timeout=100)):
        pair = sr.Star.concatenate([CUBE, star]).sample(2, seed=0)
        np.testing.assert_allclose(graph.evaluate(pair[:, :4]), pair[:, 4:], atol=1e-7)


def test_a_spent_budget_is_labelled_and_still_covers():
    graph = network("relu")
    union = reach(graph, CUBE, Settings("exact-star", max_stars=4))
    assert len(union) <= 4
    assert not union.exact
    assert all(y in union for y in graph.evaluate(points(BOX, 30)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", [0, 1])
def test_decide_is_right_on_both_sides_of_the_true_margin(one_search, kind, seed):
    weight, clause = np.array([[1.0, -1, 0], [0, 1, 1], [-1, 0, 1]]), np.array([0, 1, 1])
    bias = -np.array(true_margins(kind, seed))[clause]
    for shift in ([1e-5, 1e-5], [1e-5, -1e-5], [-1e-5, 1e-5]):
        prop = Property(weight, bias + np.array(shift)[clause], clause)
        outcome = searched(query(network(kind, seed), BOX, prop))
        assert outcome.verdict == ("verified" if min(shift) > 0 else "falsified")
        assert outcome.margin_lower <= min(shift) + 1e-7


@cache
def true_margins(kind, seed):
    import cvxpy as cp

    objectives = (lambda y: y[0] - y[1], lambda y: cp.maximum(y[1] + y[2], y[2] - y[0]))
    return [milp(kind, objective, seed) for objective in objectives]


def needle(inputs, radius, seed):
    """1 − a spike that passes 1 only within `radius` of one point, in the 1-norm."""
    at = np.random.default_rng(seed).uniform(-0.9, 0.9, inputs)

    def build(x):
        distance = ((x - at).relu() + (at - x).relu()).linear(np.ones((1, inputs)))
        return 1 - (2 - distance / radius).relu()

    box = Box(-np.ones(inputs), np.ones(inputs))
    return query(traced((inputs,), build), box, Property.classified_as(1, 1)), at


@pytest.mark.parametrize(("inputs", "radius"), [(1, 1e-11), (3, 1e-7), (6, 1e-5)])
def test_a_planted_violation_is_found(one_search, inputs, radius):
    q, at = needle(inputs, radius, inputs)
    assert np.abs(searched(q).counterexample - at).sum() <= 1.001 * radius


@pytest.mark.parametrize("method", METHODS)
def test_no_method_verifies_a_planted_violation(method):
    for inputs in (2, 40):
        outcome = decide(needle(inputs, 1e-9, 0)[0], Settings(method, timeout=0.5))
        assert outcome.margin_lower <= -1 + 1e-5


@pytest.mark.parametrize("boxes", [True, False])
@heuristics(relu_call_work=1)
def test_no_violating_input_is_ever_dropped(boxes):
    """One kept violation stops a proof, so verdicts alone would not show that others were lost."""
    graph, rng = network("relu", width=8), np.random.default_rng(0)
    x = BOX.lower + (BOX.upper - BOX.lower) * rng.random((2000, 4))
    prop = Property(np.array([[1.0, -1, 0], [0, 1, 1], [-1, 0, 1]]), 0, np.array([0, 1, 1]))
    margins = prop.clause_margins(graph.evaluate(x) @ prop.weight.T)
    level = np.quantile(margins, 0.1, axis=0)
    q, margins = query(graph, BOX, replace(prop, bias=-level[prop.clause])), margins - level
    net, free, ranges = network_of(star_lp.walk_for(problem(q), Deadline()), q.prop)
    z = np.pad(x[:, free], ((0, 0), (0, len(net.bias) - len(free))))
    for j in range(len(free), len(net.bias)):
        values = np.hstack([z[:, : len(free)], np.maximum(z[:, len(free) :], 0)])
        z[:, j] = values @ net.weight[j] + net.bias[j]
    explorer = relu.ReluSplitting(net, free, ranges, BOX, boxes, 1.0)
    queue, settled = explorer.roots(np.full(2, -np.inf), Deadline()).open, np.inf
    for _ in range(400):
        progress = explorer.explore([queue.pop(0)], 0.0, Deadline())
        queue, settled = queue + progress.open, np.minimum(settled, progress.closed)
    covered = margins >= settled
    assert settled.min() > 0
    for bounds, table, *_ in queue:
        inside = ((table[0] - 1e-12 <= z) & (z <= table[1] + 1e-12)).all(axis=1)
        covered[inside] |= bounds <= margins[inside]
    assert covered.all()


def test_one_relu_with_a_pinned_input():
    graph = traced((2,), lambda x: x.linear(np.ones((1, 2))).relu() - 0.5)
    for low in (-3.0, -1.0):
        box = Box(np.array([1.0, low]), np.array([1.0, -1.0]))
        outcome = decide(query(graph, box, Property.classified_as(1, 1)), Settings("exact-star"))
        assert outcome.verdict == "falsified"


def test_a_tie_is_not_verified(one_search):
    graph = traced((1,), lambda x: x.relu() + (-x).relu())
    q = query(graph, Box(np.array([-1.0]), np.array([2.0])), Property.classified_as(1, 1))
    assert searched(q, 0.3).verdict == "unknown"


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_the_kernel_covers_its_own_rounding(scale):
    """Every neuron is active, so the true minimum is at a corner and only rounding is at stake."""
    rng = np.random.default_rng(0)
    exactly = np.vectorize(Fraction, otypes=[object])
    for _ in range(20):
        a, b, bias = rng.normal(size=(5, 2)), rng.normal(size=(1, 5)), np.full(5, 100 * scale)
        graph = traced((2,), lambda x, a=a, b=b, c=bias: x.linear(a, c).relu().linear(b))
        box = Box(-scale * rng.random(2), scale * rng.random(2))
        q = query(graph, box, Property.classified_as(1, 1))
        net, _, (low, high) = network_of(star_lp.walk_for(problem(q), Deadline()), q.prop)
        # An infinite floor keeps the box whole.
        branch, work = np.vstack([low, high, np.zeros((3, len(low)))]), np.zeros((8, len(low)))
        bound = substitution.bound_clause(net, branch, work, 0, np.inf, 1)
        slope = (exactly(b) @ exactly(a))[0]
        corner = exactly(np.where(slope > 0, box.lower, box.upper))
        truth = slope @ corner + (exactly(b) @ exactly(bias))[0]
        assert truth - 1e-9 * scale <= bound <= truth


@pytest.mark.parametrize("options", [{"jobs": 2}, {}], ids=["workers", "depth first"])
def test_workers_and_a_full_queue_give_the_same_answers(one_search, monkeypatch, options):
    monkeypatch.setattr(driver.WorkerPools, "has_processes", lambda _: True)
    least = true_margins("clip", 0)[0]
    for shift, verdict in ((1e-5, "verified"), (-1e-5, "falsified")):
        prop = Property(np.array([[1.0, -1, 0]]), np.array([shift - least]), np.array([0]))
        with eager_workers(), heuristics(frontier_bytes=2**26 if options else 1, relu_call_work=1):
            assert searched(query(network("clip"), BOX, prop), **options).verdict == verdict


def test_recurrent_networks_give_a_tighter_union_that_is_not_called_exact():
    graph = lstm(2, units=2)
    box = around(graph, 0.7)
    star, y = sr.Star.from_bounds(box.lower, box.upper), graph.evaluate(points(box))
    plain = reach(graph, star, Settings("exact-star"))
    union = reach(graph, star, Settings("exact-star", split_gates=True, max_stars=6))
    assert (len(plain), plain.exact, len(union), union.exact) == (1, False, 6, False)
    low, high = union.bounds()
    assert ((low <= y) & (y <= high)).all()
    assert all(point in union for point in y[:20])
    assert (high - low).sum() < np.diff(plain.bounds(), axis=0).sum()


def test_splitting_gates_raises_the_margin():
    graph = lstm(2, units=2)
    q = query(graph, around(graph, 0.7))
    start = decide(q, Settings("star-lp")).margin_lower
    q = query(graph, q.inputs, Property(q.prop.weight, q.prop.bias - start - 1e-4, q.prop.clause))
    assert decide(q, Settings("exact-star")).verdict == "unknown"
    outcome = decide(q, Settings("exact-star", split_gates=True, timeout=100))
    assert 0 < outcome.margin_lower <= min(map(q.prop.margin, graph.evaluate(points(q.inputs))))


def test_is_piecewise_linear():
    assert all(lower(network(kind)).is_piecewise_linear() for kind in KINDS)
    for other in (lstm(), traced((2,), lambda x: x * x[::-1]), traced((2,), lambda x: x.tanh())):
        assert not lower(other).is_piecewise_linear()
