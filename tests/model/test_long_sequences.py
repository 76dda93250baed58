"""Work that must not grow with the square of the steps. It is counted here, not timed."""

import numpy as np
import pytest

import starreach as sr
from starreach.engines.domains import zonotope
from starreach.engines.heuristics import HEURISTICS
from starreach.ir.nodes import Linear
from starreach.model import tracer
from starreach.sets.box import Box
from tests.importers.oracles import model, node, run

RNG = np.random.default_rng(0)


def gated(steps, as_index=False):
    """h ← tanh(x + h·W), doubled where it is above 0.1: by a mask, or by an index."""
    nodes = [node("Gather", "x i0", "h0", axis=1)]
    for t in range(1, steps):
        nodes += [
            node("Gather", f"x i{t}", f"x{t}", axis=1),
            node("MatMul", f"h{t - 1} W", f"m{t}"),
            node("Add", f"x{t} m{t}", f"a{t}"),
            node("Tanh", f"a{t}", f"t{t}"),
            node("Greater", f"t{t} limit", f"g{t}"),
            node("Cast", f"g{t}", f"c{t}", to=7 if as_index else 1),
            node("Gather", f"scales c{t}", f"s{t}")
            if as_index
            else node("Add", f"c{t} one", f"s{t}"),
            node("Mul", f"t{t} s{t}", "y" if t == steps - 1 else f"h{t}"),
        ]
    constants = {f"i{t}": t for t in range(steps)} | {"W": 0.1 * np.eye(2), "limit": 0.1}
    return model(nodes, [1, steps, 2], constants | {"scales": [1.0, 2.0], "one": 1.0})


@pytest.mark.parametrize("as_index", [False, True])
def test_a_comparison_at_every_step(as_index, monkeypatch):
    steps = 40
    proto, x = gated(steps, as_index), RNG.choice([-1.0, 1.0], (1, steps, 2))
    loaded, lowered, products = sr.load_model(proto), [], []
    lower, evaluate = tracer.lower, Linear.evaluate
    monkeypatch.setattr(tracer, "FREE_NODES", 0)
    monkeypatch.setattr(tracer, "BOUNDS_PER_NODE", 2)
    monkeypatch.setattr(
        tracer, "lower", lambda g, **k: lowered.append(len(g.nodes)) or lower(g, **k)
    )
    monkeypatch.setattr(Linear, "evaluate", lambda *a: products.append(1) or evaluate(*a))
    expected = run(proto, x.astype(np.float32))
    np.testing.assert_allclose(loaded.evaluate(x), expected, atol=1e-6)
    assert len(products) < 5 * steps
    graph = loaded.graph(x.shape, Box(x - 0.01, x + 0.01))
    # An index must be known, whatever that costs.
    assert (sum(lowered) <= 2 * len(graph.nodes)) != as_index
    low, high = sr.reach(loaded, sr.Star.from_bounds(x - 0.01, x + 0.01)).bounds()
    assert ((low < expected) & (expected < high) & (high - low < 0.05)).all()


@pytest.mark.filterwarnings("ignore:the data has no labels")
def test_a_low_order_pass_saves_the_full_pass_only_where_it_proves(monkeypatch):
    # The state turns and never fades, so boxing a noise symbol loses much.
    turn = np.linalg.qr(RNG.normal(size=(8, 8)))[0]
    rnn = sr.RNN(1e-4 * RNG.normal(size=(8, 40)), turn)
    data, caps, make = sr.Dataset([RNG.normal(size=(120, 40))]), [], zonotope.ZonotopePass
    monkeypatch.setitem(vars(HEURISTICS), "low_order_symbols", 300)
    monkeypatch.setitem(vars(HEURISTICS), "low_order_min_symbols", 900)
    monkeypatch.setattr(
        zonotope, "ZonotopePass", lambda *a, **k: caps.append(k.get("max_columns")) or make(*a, **k)
    )
    x = data.sequences[0]
    low, high = sr.reach(rnn, sr.Star.from_bounds(x - 1e-3, x + 1e-3), method="star").bounds()
    for tolerance, passes in ((1e30, [300]), (0.55 * (high - low).max(), [300, None])):
        caps.clear()
        (row,) = sr.verify(rnn, data, sr.Linf(1e-3), method="star", tolerance=tolerance).rows
        assert (row.verdict, caps) == ("verified", passes)
