"""Deep, wide networks and optimised slopes."""

from itertools import product

import numpy as np
import pytest
from scipy.optimize import linprog

from starreach.base.clock import Deadline
from starreach.engines import methods
from starreach.engines.branching.relu_splitting_deeppoly import DeepPolyReluSplitting
from starreach.engines.decide import decide
from starreach.engines.domains import deeppoly
from starreach.engines.domains.deep_networks import is_deep_and_wide
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.reach import reach
from starreach.engines.settings import Settings
from starreach.ir.lowering import lower
from starreach.properties.linear import Property
from starreach.relaxations.functions import Fn
from starreach.sets.box import Box
from starreach.sets.star import Star
from tests.networks import around, explored, heuristics, lstm, points, problem, query, traced

LAYERS, CHANNELS = 14, 12
BOUNDS = "star", "deeppoly", "slopes"


def above(graph, box, level):
    weight = np.eye(1, graph.output.size)
    return query(graph, box, Property(weight, np.array([-level]), np.zeros(1, int)))


def convolutions(x):
    rng = np.random.default_rng(0)
    for _ in range(LAYERS):
        weights = rng.normal(0, np.sqrt(1 / CHANNELS), (2, CHANNELS, CHANNELS))
        x = (x[1:].linear(weights[0]) + x[:-1].linear(weights[1])).apply(Fn.LEAKY_RELU, 0.1)
    return x[0] + x[-1]


@pytest.fixture
def crowded(monkeypatch):
    """A small network, a pass with far too few columns for it, and the gradient's widths."""
    monkeypatch.setitem(vars(HEURISTICS), "reduction_period", 16)
    monkeypatch.setitem(vars(HEURISTICS), "max_symbols", 16)
    monkeypatch.setitem(vars(HEURISTICS), "deep_layer_steps", 1)
    graph = traced((LAYERS + 8, CHANNELS), convolutions)
    box = around(graph, 1e-4)
    steps = 1e-7 * np.eye(graph.input_size).reshape(-1, *graph.input_shape)
    slopes = (graph.evaluate(box.centre + steps) - graph.evaluate(box.centre)) / 1e-7
    return graph, box, 2e-4 * np.abs(slopes).sum(axis=0)


def test_reach_stays_tight_where_generators_do_not_fit(crowded, monkeypatch):
    graph, box, widths = crowded
    star = Star.from_bounds(box.lower, box.upper)
    assert np.median(np.ptp(reach(graph, star, Settings("star")).bounds(), axis=0) / widths) > 20
    monkeypatch.setitem(vars(HEURISTICS), "deep_min_symbols", 1000)
    low, high = reach(graph, star, Settings("star", timeout=1000)).bounds()
    y = graph.evaluate(points(box))
    assert ((low <= y) & (y <= high)).all()
    assert (high - low < 1.5 * widths).all()


@pytest.mark.parametrize("method", ["star", "deeppoly", "auto"])
def test_a_deep_network_is_proved_by_back_substitution(crowded, monkeypatch, method):
    graph, box, widths = crowded
    ask = above(graph, box, graph.evaluate(box.centre)[0] - widths[0])
    assert decide(ask, Settings("star")).verdict == "unknown"
    monkeypatch.setitem(vars(HEURISTICS), "deep_min_symbols", 1000)
    assert 0 < decide(ask, Settings(method, timeout=1000)).margin_lower < 0.51 * widths[0]


def test_a_recurrent_network_is_not_deep_and_wide(monkeypatch):
    monkeypatch.setitem(vars(HEURISTICS), "deep_min_symbols", 10)
    assert not is_deep_and_wide(lower(lstm(steps=40)))


def test_slopes_gain_on_an_lstm_and_auto_names_the_stage():
    graph = lstm(steps=8, units=8, gain=2)
    box = around(graph, 0.06)
    analysis = deeppoly.analyse(problem(above(graph, box, 0)), Deadline())
    plain, sampled = analysis.bound(Deadline(), 0)[0], graph.evaluate(points(box))[:, 0].min()
    level = plain + 0.01 * (sampled - plain)
    assert level < explored(DeepPolyReluSplitting(analysis, 0, level), 1, 1)[0] < sampled
    outcome = decide(above(graph, box, level), Settings(timeout=1000))
    assert (outcome.verdict, outcome.stage) == ("verified", "slopes")


def test_splits_come_near_the_least_value_of_a_relu_layer(monkeypatch):
    """With one layer the ranges are exact, and an LP for each pattern of signs gives the truth."""
    rng = np.random.default_rng(0)
    weight, bias, out = rng.normal(size=(6, 20)), rng.normal(size=6), np.array([1, -1] * 3)
    graph = traced((20,), lambda x: x.linear(weight, bias).apply(Fn.LEAKY_RELU).linear(out[None]))
    box, truth = Box(-np.ones(20), np.ones(20)), np.inf
    for on in map(np.array, product((0, 1), repeat=6)):
        sign = 1 - 2 * on
        found = linprog((on * out) @ weight, sign[:, None] * weight, -sign * bias, bounds=(-1, 1))
        truth = min(truth, found.fun + (on * out) @ bias) if found.success else truth
    monkeypatch.setitem(vars(HEURISTICS), "relu_max_neurons", 0)
    close, over = above(graph, box, 1.1 * truth), above(graph, box, truth + 1e-6)
    outcome = decide(close, Settings(timeout=1000))
    assert (outcome.verdict, outcome.stage) == ("verified", "slopes")
    stages = [stage for stage in methods.METHODS["auto"].stages if stage.name in BOUNDS]
    assert decide(over, Settings(), stages).margin_lower < 0
    with heuristics(deeppoly_splits=0):
        assert decide(close, Settings(), stages).verdict == "unknown"
