"""The mesh domain and its search, against dense evaluation. The campaign has random networks."""

from itertools import pairwise

import mpmath
import numpy as np
import pytest

import starreach as sr
from starreach.base.clock import Deadline
from starreach.engines.branching.mesh_splitting import MeshSplitting
from starreach.engines.branching.selection import box_splitting
from starreach.engines.branching.strategy import Branch
from starreach.engines.decide import decide
from starreach.engines.domains import zonotope
from starreach.engines.domains.mesh import rows
from starreach.engines.domains.mesh.passes import MeshPass
from starreach.engines.findings import Findings
from starreach.engines.query import Query
from starreach.engines.settings import Settings
from starreach.perturbations.conversion import input_set
from starreach.properties.linear import Property
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.interpolation import interpolation_gap, slope_range
from starreach.sets.box import Box
from tests.campaign.oracle import EXACT, UNARY
from tests.networks import around, heuristics, log_bands, lstm, problem, query, traced
from tests.relaxations.test_planes import CASES, random_bounds

CLIP = np.random.default_rng(0).normal(size=40) / 4
RATE = 8000


def above(levels):
    return Property(np.eye(len(levels)), -np.asarray(levels), np.arange(len(levels)))


def magnitudes():
    """The logarithms of two bands of magnitudes, as in TensorFlow's front end."""
    angle = 2 * np.pi * np.outer(np.arange(1, 7), np.arange(40)) / 40
    bank = np.kron(np.eye(2), np.ones(3))

    def build(x):
        re, im = x.linear(np.cos(angle)), x.linear(np.sin(angle))
        return (re * re + im * im).apply(Fn.SQRT).linear(bank).apply(Fn.LOG)

    return traced((40,), build)


def disturbed(graph, kind, share, arithmetic="real"):
    """Findings for clauses that fail on this share of the set, with points and their margins."""
    (member,) = kind.signals(sr.Sample(CLIP, RATE))
    inputs = input_set(member)
    box = inputs.parameters
    shares = np.random.default_rng(1).random((4000, len(box.lower))).clip(0.02, 0.98)
    theta = box.lower + (shares - 0.02) / 0.96 * (box.upper - box.lower)
    y = graph.evaluate(inputs.offset.centre + inputs.moved(theta)).reshape(len(theta), -1)
    levels = np.quantile(y, share, axis=0) if share > 0 else y.min(axis=0) + share
    asked = Query(graph, inputs, above(levels), lambda _: False, np.float64)
    return (
        asked,
        Findings(asked, Settings(arithmetic=arithmetic)),
        theta.clip(*vars(box).values()),
        y - levels,
    )


@pytest.mark.parametrize(("f", "p", "q"), [c for c in CASES if isinstance(c[0], Fn)])
def test_a_gap_and_the_slopes_hold_for_every_function(f, p, q):
    rng, finite = np.random.default_rng(int(f)), 0
    for l, u in random_bounds(rng, f, 60, extreme=False)[:, :2]:
        ends = EXACT.lift(np.array([l, u]))
        for w in EXACT.lift(np.array([0.5, rng.random()])):
            at = np.array([*ends, ends[0] * (1 - w) + ends[1] * w])
            first, last, middle = UNARY[f](EXACT, at, p, q)
            variance = float(w * (1 - w) * (ends[1] - ends[0]) ** 2)
            below, over = interpolation_gap(int(f), l, u, variance, float(p), float(q))
            if below + over < np.inf:
                finite += 1
                assert -below <= middle - (first * (1 - w) + last * w) <= over
                low, high = slope_range(int(f), l, u, float(p), float(q))
                assert low - 2.0**-999 <= (last - middle) / (at[1] - at[2]) <= high + 2.0**-999
    assert finite > 60


def test_the_vectorised_gates_are_as_accurate_as_is_paid_for():
    x = np.r_[np.linspace(-40, 40, 1601), -1e300, 1e300]
    out, a, b = np.empty((3, len(x)))
    rows.evaluate(int(Fn2.GATE_TANH), x, x[::-1] / 2, 0.0, 0.0, out, a, b)
    s, t = (
        np.array([float(f(v)) for v in x])
        for f in (lambda v: mpmath.tanh(v / 2) / 2 + 0.5, lambda v: mpmath.tanh(v / 2))
    )
    t = t[::-1]
    errors = np.abs([out - s * t, a - s * (1 - s) * t, b - s * (1 - t * t)])
    assert errors.max() < rows.GATE_ERROR / 10


@pytest.mark.parametrize("nan", [np.nan, -np.nan])
def test_a_range_never_loses_a_nan(nan):
    assert rows.extremes(np.array([-0.0, 3.0, -2.0, 1e-320])) == (-2.0, 3.0)
    assert np.isnan(rows.extremes(np.r_[np.ones(20), nan, np.ones(20)])).any()


def test_a_finer_mesh_proves_what_a_zonotope_cannot():
    graph = lstm(gain=2.0)
    box = around(graph, 0.7 * (np.arange(15) == 1).reshape(5, 3))
    y = graph.evaluate(np.linspace(box.lower, box.upper, 999)).min(axis=0)
    posed = problem(query(graph, box, above(y)))
    lacks = [-zonotope.bound(posed, Deadline()).lower.min()]
    for nodes in (9, 33, 129):
        ticks = [np.linspace(posed.box.lower[1], posed.box.upper[1], nodes)]
        (found,) = MeshPass(posed, posed.free).bounds(ticks, np.arange(3), Deadline())
        lacks.append(-found.lower.min())
    assert all(0 < fine < coarse / 5 for coarse, fine in pairwise(lacks))


KINDS = {
    "saturating gain": sr.Gain(14),
    "mix": sr.Mix(3, CLIP[::-1]),
    "hum": sr.Hum(-3, 430),
    "gain and hum": sr.Gain(3).then(sr.Hum(-10, 300)),
}


@pytest.mark.parametrize("nodes", [12, 200])
@pytest.mark.parametrize("graph", [log_bands, magnitudes])
@pytest.mark.parametrize("kind", KINDS)
def test_a_search_drops_no_point_below_its_bound(kind, graph, nodes):
    """One kept violation stops a proof, so verdicts alone would not show that others were lost."""
    _, findings, theta, margins = disturbed(graph(), KINDS[kind], 0.01)
    with heuristics(
        mesh_nodes=(nodes,) * 4, mesh_first_length=9, mesh_short_nodes=1e9, mesh_shortening=9
    ):
        strategy = box_splitting(findings, findings.problem, findings.problem.free, 1.0)
        assert isinstance(strategy, MeshSplitting)
        queue = [Branch(findings.lower, findings.problem.box)]
        dropped = np.zeros(len(theta), bool)
        for _ in range(60):
            progress = strategy.split(parent := queue.pop(0), Deadline())
            rest = inside(parent, theta)
            for branch in progress.open:
                assert (margins[inside(branch, theta)] >= branch.lower).all()
                rest &= ~inside(branch, theta)
            assert (margins[rest] >= progress.closed).all()
            queue, dropped = queue + progress.open, dropped | rest
    assert margins[dropped].min(initial=1) > 0
    assert dropped.mean() > 0.3 or nodes == 12


def inside(branch, theta):
    return ((branch.content.lower <= theta) & (theta <= branch.content.upper)).all(axis=1)


@pytest.mark.parametrize("arithmetic", ["real", "float32"])
@pytest.mark.parametrize("kind", ["saturating gain", "mix", "hum"])
def test_auto_proves_close_to_the_true_margin_and_not_past_it(kind, arithmetic):
    for room, verdict in ((-0.05, "verified"), (0.001, "unknown")):
        asked, _, _, margins = disturbed(magnitudes(), KINDS[kind], room)
        outcome = decide(asked, Settings(arithmetic=arithmetic, timeout=20 if room < 0 else 0.2))
        assert outcome.verdict == verdict
        assert outcome.margin_lower <= margins.min()


def test_a_phase_with_few_cells_still_covers_its_circle():
    """The sum is greatest halfway between two nodes, where the chord is furthest inside."""
    graph = traced((40,), lambda x: x.linear(np.eye(40)[:1] + np.eye(40)[5:6]))
    _, findings, _, margins = disturbed(graph, sr.Hum(-20, 400), -0.001)
    with heuristics(mesh_nodes=(4,) * 4, mesh_first_length=9):
        strategy = MeshSplitting(findings.problem, findings.problem.free)
        progress = strategy.roots(findings.lower, Deadline())
    least = min(np.min(progress.closed), *(b.lower.min() for b in progress.open), np.inf)
    assert margins.min() - 1e-4 < least <= margins.min()


@heuristics(mesh_blow_up=np.inf)
def test_an_atom_is_bounded_while_its_output_lives():
    """The first atom is ready long before the second, whose operations reuse its memory."""
    graph = traced(
        (4,),
        lambda x: x.builder.concatenate(
            [
                x[:2].tanh().linear(np.ones((1, 2))),
                (2 * x[2:]).tanh().linear(np.ones((2, 2))).tanh()[:1] * 1e-3,
            ]
        ),
    )
    box = Box(-np.ones(4), np.ones(4))
    posed = problem(query(graph, box, Property(np.eye(2), np.array([1.5, -1.0]), np.zeros(2, int))))
    (found,) = MeshPass(posed, np.array([0])).bounds(
        [np.linspace(-1, 1, 9)], np.arange(1), Deadline()
    )
    assert -0.2 < found.lower.min() <= 1.5 - 2 * np.tanh(1)
