import numpy as np
import pytest

from starreach.engines.decide import decide
from starreach.engines.domains.zonotope.clauses import Clauses
from starreach.engines.domains.zonotope.passes import ZonotopePass
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.reach import reach
from starreach.engines.settings import METHODS, Settings
from starreach.ir.lowering import lower
from starreach.ir.ops import Energy
from starreach.properties.linear import Property
from starreach.relaxations.functions import Fn
from starreach.relaxations.vectors.energy import Frame, energy_relaxation
from starreach.sets.box import Box
from starreach.sets.star import Star
from tests.networks import around, gru, log_bands, lstm, points, query, traced

ONE_PASS = [
    Settings("interval"),
    Settings("star"),
    Settings("star", arithmetic="float32"),
    Settings("deeppoly"),
    Settings("deeppoly", standalone=True, depth=1),
    Settings("deeppoly", transformers="dac"),
]


def bounds(graph, box, settings):
    return reach(graph, Star.from_bounds(box.lower, box.upper), settings).bounds()


def width(graph, box, method, **options):
    return np.diff(bounds(graph, box, Settings(method, **options)), axis=0).sum()


@pytest.mark.parametrize("settings", ONE_PASS)
@pytest.mark.parametrize("graph", [lstm(), gru(True), log_bands()], ids=["lstm", "gru", "bands"])
@pytest.mark.parametrize("radius", [0, 1e-300, 1e-5, 0.05, 1, 800])
def test_bounds_enclose_sampled_outputs(graph, settings, radius):
    box = around(graph, radius)
    (low, high), y = bounds(graph, box, settings), graph.evaluate(points(box))
    assert (low <= y).all()
    assert (y <= high).all()
    assert np.isfinite([low, high]).all()


@pytest.mark.parametrize("method", METHODS)
def test_no_method_skips_an_activation(method):
    box = Box(np.array([2.0]), np.array([3.0]))
    low, high = bounds(traced((1,), lambda x: x.tanh()), box, Settings(method))
    assert 0.96 <= low <= np.tanh(2)
    assert np.tanh(3) <= high <= 0.996


@pytest.mark.parametrize("method", METHODS)
def test_overflow_proves_nothing(method):
    huge = np.array([[1e200, -1e200], [1e200, 1e200]])
    graph = traced((2,), lambda x: x.linear(huge).linear(huge).tanh().linear(np.eye(2)))
    box = Box(-np.ones(2), np.ones(2))
    outcome = decide(query(graph, box, Property.classified_as(0, 2)), Settings(method, 0.2))
    assert outcome.margin_lower <= 0
    assert not np.isnan(bounds(graph, box, Settings(method, 0.2))).any()


def test_an_undefined_log_proves_nothing():
    graph = traced((1,), lambda x: x.apply(Fn.LOG).sigmoid() + 1)
    ask = query(graph, Box(-np.ones(1), np.ones(1)), Property.classified_as(1, 1))
    assert decide(ask, Settings("deeppoly")).margin_lower == -np.inf


def test_a_tie_is_not_robust():
    ask = query(traced((1,), lambda x: x[[0, 0]]), Box(np.ones(1), np.ones(1)))
    assert decide(ask, Settings("star")).verdict == "unknown"


def test_methods_are_ordered_by_tightness():
    graph = lstm(steps=8, units=8, gain=1.5)
    box = around(graph, 0.1)
    assert width(graph, box, "deeppoly") < width(graph, box, "star") < width(graph, box, "interval")
    depths = [width(graph, box, "deeppoly", standalone=True, depth=d) for d in (0, 2, None)]
    assert depths[0] > depths[1] > depths[2]
    assert depths[2] < width(graph, box, "deeppoly", transformers="dac")


def test_the_output_shares_the_inputs_noise_symbols():
    weight = np.array([[2.0, 1.0], [0.0, 3.0]])
    box = Star.from_bounds([0.0, 1.0], [1.0, 2.0])
    for x in (box, box.affine_map([[1.0, 1.0], [1.0, -2.0]])):
        y = reach(traced((2,), lambda x: x.linear(weight)), x, Settings("star"))
        assert np.abs((y - x.affine_map(weight)).bounds()).max() < 1e-10


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_order_reduction_keeps_long_sequences_small_and_sound(dtype, monkeypatch):
    graph = lstm(steps=300, units=8)
    box, prop = around(graph, 0.02), Property.between(np.zeros(3), np.zeros(3))
    clauses = Clauses(lower(graph), prop)
    passes = [ZonotopePass(lower(graph), box, dtype=dtype, clauses=clauses) for _ in range(3)]
    passes[0].state.control["reduce_at"] = 10**6
    assert passes[0].run()
    assert passes[1].run()
    monkeypatch.setitem(vars(HEURISTICS), "max_symbols", 40)
    assert passes[2].run()
    whole, reduced, forced = (result.lower for result in passes)
    assert passes[2].columns < 200 < passes[1].columns < passes[0].columns / 2
    np.testing.assert_allclose(reduced, whole, atol=1e-4)
    assert (np.maximum(reduced, forced) <= (graph.evaluate(points(box, 50)) @ prop.weight.T)).all()


@pytest.mark.parametrize("loudness", [0.0, 1e-3, 1.0])
def test_the_band_energy_bound_holds_and_beats_squaring_bin_by_bin(loudness):
    bands = next(op.bands for op in lower(log_bands()).ops if isinstance(op, Energy))
    s = loudness * np.random.default_rng(0).normal(size=17)
    relaxation = energy_relaxation(bands, Frame(s, np.full(len(s), 0.01)))
    x = s + 0.01 * (2 * (np.arange(2**17)[:, None] >> np.arange(17) & 1) - 1.0)
    x = np.vstack([x, s])
    energy = (x @ bands.matrix.T) ** 2 @ bands.gain.T
    rest = energy - x @ relaxation.gradient[0].T
    assert ((relaxation.lower <= energy) & (energy <= relaxation.upper)).all()
    assert ((relaxation.low <= rest) & (rest <= relaxation.high)).all()
    assert (relaxation.high - relaxation.low < 1.5 * np.ptp(rest, axis=0)).all()
    assert (
        relaxation.high - relaxation.low < bands.gain @ (0.01 * bands.magnitudes.sum(axis=1)) ** 2
    ).all()
    assert (relaxation.lower == 0).all() == (loudness < 0.01)
