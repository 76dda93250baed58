"""An ellipsoid in place of old errors holds all that they did, and little more."""

import numpy as np
import pytest

from starreach.engines.domains.zonotope.ellipsoidal_reduction import (
    EllipsoidalPass,
    reduce_to_ellipsoid,
)
from starreach.engines.domains.zonotope.order_reduction import live_ops, slots_of
from starreach.engines.domains.zonotope.passes import ZonotopePass
from starreach.engines.heuristics import HEURISTICS
from starreach.ir.lowering import lower
from starreach.sets.box import Box
from tests.networks import around, gru, heuristics, lstm, points


def two_inputs(graph):
    centre, free = around(graph, 0).lower.ravel(), 0.3 * (np.arange(graph.input_size) < 2)
    return Box(centre - free, centre + free)


def support(forward, slots, directions):
    """Each direction's slopes on the two inputs, and its support function over all else."""
    rows = directions @ forward.rows(slots).astype(np.float64)
    is_input = forward.state.origins[: forward.columns] >= 0
    slopes, total = rows[:, is_input], np.abs(directions) @ forward.state.values["error"][slots]
    rows[:, is_input] = 0
    for start, stop, *_ in forward.balls:
        total += np.linalg.norm(rows[:, start:stop], axis=1)
        rows[:, start:stop] = 0
    return slopes, total + np.abs(rows).sum(axis=1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_ellipsoid_has_no_less_support_in_every_direction(dtype):
    graph, rng, ratios = lstm(steps=16), np.random.default_rng(0), []
    forward = ZonotopePass(lower(graph), two_inputs(graph), dtype=dtype)
    for i in np.flatnonzero(forward.packed.ops["dense"]).tolist():
        assert forward.run(i)
        slots, columns = (
            slots_of(forward.packed, live_ops(forward.packed, forward.state)),
            forward.columns,
        )
        directions = np.vstack([np.eye(len(slots)), rng.normal(size=(300, len(slots)))])
        slopes, before = support(forward, slots, directions)
        reduce_to_ellipsoid(forward.packed, forward.state)
        if forward.columns < columns:
            same, after = support(forward, slots, directions)
            np.testing.assert_allclose(same, slopes, atol=1e-12)
            assert (after >= before * (1 - 1e-12)).all()
            ratios.append(np.median(after[before > 0] / before[before > 0]))
    assert len(ratios) > 2
    assert max(ratios) < 1.25


def test_an_ellipsoidal_pass_holds_every_output(monkeypatch):
    monkeypatch.setitem(vars(HEURISTICS), "ellipsoid_first", 16)
    graph = lstm(steps=40)
    box, program = two_inputs(graph), lower(graph)
    forward, plain = EllipsoidalPass(program, box), ZonotopePass(program, box)
    assert forward.run()
    assert plain.run()
    assert len(forward.balls) == 1
    assert forward.columns < plain.columns / 2
    forward.rows(forward.packed.outputs)
    v = forward.state.values[forward.packed.outputs]
    y = graph.evaluate(points(box, 500).reshape(-1, *graph.input_shape)).reshape(-1, len(v))
    assert ((v["lower"] <= y) & (y <= v["upper"])).all()


@pytest.mark.parametrize("first", range(40, 56, 3))
def test_the_reduction_waits_until_a_steps_gates_are_no_longer_alive(first):
    """Only the state fits in the ellipsoid, wherever in a step the reduction first falls due."""
    graph = gru(pytorch_spelling=True, steps=40, units=8)
    limits = {"ellipsoid_max_values": 20, "reduction_payback": 0}
    with heuristics(ellipsoid_first=first, **limits):
        forward = EllipsoidalPass(lower(graph), two_inputs(graph))
        assert forward.run()
    assert forward.reductions == 0  # Nothing was boxed.
    assert len(forward.balls) == 1
