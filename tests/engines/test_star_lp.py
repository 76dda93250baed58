import time

import numpy as np
import pytest

import starreach as sr
from starreach.base.clock import Deadline
from starreach.engines.decide import decide
from starreach.engines.domains import star_lp
from starreach.engines.domains.star_lp import walk
from starreach.engines.reach import reach
from starreach.engines.settings import Settings
from starreach.relaxations.functions import Fn
from starreach.sets.box import Box
from tests.networks import around, gru, log_bands, lstm, points, problem, query, traced


def curves(x):
    w = np.random.default_rng(0).normal(size=(3, 3))
    h = x.linear(w)
    mixed = h.apply(Fn.SOFTPLUS) + h.apply(Fn.ELU, 1.0) * x - h.apply(Fn.SQUARE).maximum(x)
    return mixed.linear(w).softmax()


GRAPHS = {
    "lstm": lstm(3),
    "gru": gru(True, 3),
    "bands": log_bands(),
    "curves": traced((3,), curves),
}


def box_star(box):
    return sr.Star.from_bounds(box.lower, box.upper)


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("radius", [0, 1e-300, 1e-5, 0.3, 800])
def test_the_star_holds_sampled_outputs_without_help_from_the_plain_star(name, radius):
    graph, box = GRAPHS[name], around(GRAPHS[name], radius)
    out = reach(graph, box_star(box), Settings("star-lp"))
    (low, high), y = out.bounds(), graph.evaluate(points(box))
    assert (low <= y).all()
    assert (y <= high).all()
    assert all(point in out for point in y[:4])


@pytest.mark.parametrize("options", [{}, {"solver": "cvxpy"}, {"arithmetic": "float32"}])
def test_it_is_strictly_tighter_than_the_star_even_when_that_verifies(options):
    graph = lstm(2, units=3)
    q = query(graph, around(graph, 0.1))
    star, refined = (decide(q, Settings(m, **options)) for m in ("star", "star-lp"))
    worst = min(q.prop.margin(y) for y in graph.evaluate(points(q.inputs)))
    assert 0 < star.margin_lower < refined.margin_lower <= worst


def test_all_the_stages_of_reach_share_one_deadline(monkeypatch):
    seen, walk_from = [], star_lp.walk_from
    monkeypatch.setattr(star_lp, "walk_from", lambda *a: seen.append(a[-1].left) or walk_from(*a))
    monkeypatch.setattr("starreach.engines.reach._zonotope", lambda *_: time.sleep(0.05))
    reach(
        traced((1,), lambda x: x.relu()), sr.Star.from_bounds([-1], [1]), Settings("star-lp", 1.0)
    )
    assert seen[-1] <= 0.95


def test_input_and_output_stay_correlated_and_constraints_count():
    graph = traced((2,), lambda x: (x + 5).relu() + x.relu())
    x = sr.Star.from_bounds([-1, -1], [1, 1]).intersect([1, 1], -1)
    y = reach(graph, x, Settings("star-lp"))
    np.testing.assert_allclose((y - x).bounds(), 5, atol=1e-8)


def test_steps_before_the_noise_cost_no_variables():
    counts = []
    for steps in (3, 30):
        graph = lstm(steps)
        radius = np.zeros(graph.input_shape)
        radius[-1] = 0.2
        out = reach(graph, box_star(around(graph, radius)), Settings("star-lp"))
        counts.append(len(out.parts.forms.variables))
    assert counts[0] == counts[1] == 3 + 3 * 4


def test_a_tight_memory_budget_only_loosens(monkeypatch):
    graph = lstm(6)
    q = query(graph, around(graph, 0.3))
    full = star_lp.bound(problem(q, "star-lp"), Deadline()).lower.min()
    monkeypatch.setattr(walk, "MAX_ENTRIES", 200)
    assert -np.inf < star_lp.bound(problem(q, "star-lp"), Deadline()).lower.min() < full


@pytest.mark.parametrize("method", ["star-lp", "exact-star"])
def test_no_time_and_overflow_prove_nothing_false(method):
    graph = lstm()
    q = query(graph, around(graph, 3))
    outcome = decide(q, Settings(method, timeout=1e-9))
    assert (outcome.verdict, outcome.timed_out) == ("unknown", True)
    low, high = reach(graph, box_star(q.inputs), Settings(method, timeout=1e-9)).bounds()
    y = graph.evaluate(points(q.inputs))
    assert ((low <= y) & (y <= high)).all()
    huge = traced((2,), lambda x: ((x * 1e200).relu() * 1e200).linear(np.array([[1.0, -1.0]])))
    box = Box(-np.ones(2), np.ones(2))
    assert decide(query(huge, box), Settings(method, timeout=1)).verdict != "verified"
    assert np.isinf(reach(huge, box_star(box), Settings(method)).bounds()).all()


def test_both_methods_beat_the_star_on_the_reference_cnn_lstm(evidence):
    model = sr.load_model(evidence / "reference/vowels_cnn_lstm.onnx")
    data = np.load(evidence / "reference/vowels_sample.npz")
    x = data["x"][:1, : data["lengths"][0]].astype(float)
    radius = np.zeros_like(x)
    radius[:, -1] = 0.9 * np.abs(x.mean(axis=1))
    q = query(model.graph(x.shape), Box(x - radius, x + radius))
    star, refined, exact = (
        decide(q, Settings(m, timeout=300)).margin_lower for m in ("star", "star-lp", "exact-star")
    )
    worst = min(q.prop.margin(y) for y in q.graph.evaluate(points(q.inputs, 100)))
    assert star + 1e-3 < refined <= exact <= worst
