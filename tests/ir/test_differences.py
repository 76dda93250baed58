"""The differences that a program computes hold those of its two runs, and shrink with them."""

import numpy as np
import pytest

from starreach.engines.domains.zonotope.ranges import star_ranges
from starreach.ir import differences
from starreach.ir.lowering import lower
from starreach.ir.tensor import Builder
from starreach.layers import cells
from starreach.relaxations.functions import Fn
from starreach.sets.box import Box


def unary(function, p=0.0, q=0.0):
    return lambda x, y: x.apply(function, p, q)


RULES = {
    **{f.name: unary(f, 0.5**0.5 * (f == Fn.GELU)) for f in differences._SLOPES},
    **{f.name: unary(f) for f in differences._DERIVATIVES},
    **{f"leaky {p}": unary(Fn.LEAKY_RELU, p) for p in (0, 0.1, -1, 2)},
    **{f"clip {e}": unary(Fn.CLIP, *e) for e in [(-0.3, 0.5), (0.2, np.inf), (-np.inf, 0.1)]},
    **{f"elu {p}": unary(Fn.ELU, p) for p in (0.5, 2)},
    "square": unary(Fn.SQUARE),
    "reciprocal": lambda x, y: 1 / (x + 30),
    "product": lambda x, y: x * y,
    "gate": lambda x, y: x.sigmoid() * y,
    "gate and tanh": lambda x, y: x.sigmoid() * y.tanh(),
    "maximum": lambda x, y: x.maximum(y),
}


def layer(rule):
    def build(x, w):
        hidden = rule(x.linear(w[0, :4, :2], w[0, :4, 2]), x.linear(w[1, :4, :2]))
        return hidden.linear(w[2, :2, :4])

    return build


def recurrent(step, gates, states, functions):
    def build(x, w):
        parts = w[0, : 3 * gates, :1], w[1, : 3 * gates, :3], w[2, : 3 * gates, 0], None
        cell = cells.RecurrentCell(*parts, functions)
        return cells.unroll(step, cell, x[[0, 1, 0, 1], None], (None,) * states)[1][0]

    return build


SIGMOID, TANH = (lambda x: x.sigmoid()), (lambda x: x.tanh())
NETWORKS = {name: layer(rule) for name, rule in RULES.items()} | {
    "lstm": recurrent(cells.lstm_step, 4, 2, [SIGMOID, TANH, TANH]),
    "gru": recurrent(cells.gru_step, 3, 1, [SIGMOID, TANH]),
}


def bounded(name, change, width, rng, arithmetic="real"):
    """Return bounds on the difference of two runs, and its values at points of the box."""
    weights, builder = 0.7 * rng.normal(size=(3, 12, 4)), Builder((2,))
    versions = weights, weights + change * rng.normal(size=weights.shape)
    graph = builder.finish(builder.stack([NETWORKS[name](builder.input, w) for w in versions]))
    centre, program = rng.uniform(-1, 1, 2), lower(graph, logits=False)
    box = Box(centre - width, centre + width)
    slack = star_ranges(program, box, arithmetic).slack
    both = differences.with_differences(program, *program.outputs, slack, {})
    ranges, outputs = star_ranges(both, box, arithmetic), both.outputs[program.outputs.size :]
    ys = graph.evaluate(centre + width * rng.uniform(-1.2, 1.2, (300, 2)).clip(-1, 1))
    return ranges.lower[outputs], ranges.upper[outputs], ys[:, 1] - ys[:, 0]


@pytest.mark.parametrize("name", NETWORKS)
def test_the_bounds_hold_every_difference(name):
    rng = np.random.default_rng(0)
    for change in (1e-3, 0.3):
        for width in (0, 0.02, 1):
            low, high, values = bounded(name, change, width, rng)
            assert np.isfinite([low, high]).all()
            assert ((low <= values) & (values <= high)).all()


@pytest.mark.parametrize("name", NETWORKS)
def test_what_the_runs_share_cancels(name):
    low, high, _ = bounded(name, 1e-7, 0.5, np.random.default_rng(1))
    assert (high - low).max() < 1e-4


def test_float32_bounds_leave_room_for_each_runs_own_rounding():
    widths = {}
    for arithmetic in ("real", "float32"):
        low, high, _ = bounded("lstm", 0, 0.5, np.random.default_rng(1), arithmetic)
        widths[arithmetic] = (high - low).min()
    assert widths["real"] < 1e-10
    assert 2**-22 < widths["float32"] < 1e-2


@pytest.mark.parametrize("function", differences._SLOPES)
def test_the_tabled_slopes_hold_every_chord(function):
    x, (low, high) = np.linspace(-12, 12, 20001), differences._SLOPES[function]
    for p in (0.5, 1.0):
        slopes = np.diff(function.entry.array(x, p, 0)) / np.diff(x)
        assert low - 1e-9 <= slopes.min() <= slopes.max() <= high + 1e-9


def test_a_slope_that_is_slightly_wrong_is_caught(monkeypatch):
    monkeypatch.setitem(differences._DERIVATIVES, Fn.TANH, lambda w, x: w.tanh_slope(x, 0.99))
    low, high, values = bounded("TANH", 1e-3, 0, np.random.default_rng(0))
    assert not ((low <= values) & (values <= high)).all()
