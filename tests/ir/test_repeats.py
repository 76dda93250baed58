"""Random steps, whose states may be inputs, constants or copies, against a plain unrolling."""

import numpy as np
import pytest

from starreach.engines.domains.zonotope.ranges import star_ranges
from starreach.ir.lowering import lower
from starreach.ir.repeats import TracedStep
from starreach.relaxations.functions import Fn
from tests.networks import around, traced

WIDTH = 3


def random_step(seed, nested):
    def step(x, states):
        rng, builder = np.random.default_rng(seed), x.builder
        values = [x, *states, builder.tensor(np.zeros(WIDTH)), builder.tensor(np.ones(WIDTH))]

        def pick():
            chosen = builder.concatenate([values[k] for k in rng.integers(len(values), size=2)])
            return chosen[
                rng.integers(2 * WIDTH, size=WIDTH) if rng.random() < 0.3 else slice(WIDTH)
            ]

        def bands():
            squares = pick().linear(rng.normal(size=(4, WIDTH))).apply(Fn.SQUARE)
            return squares.linear(rng.random((WIDTH, 4))).tanh()

        def inner():
            xs = builder.stack([pick(), pick(), pick()])
            return repeated(random_step(seed + 1, False), xs, [pick(), pick()])[0][-1]

        makers = [
            lambda: pick().linear(rng.normal(0, 0.5, (WIDTH, WIDTH)), rng.normal(size=WIDTH)),
            lambda: pick() + pick(),
            lambda: pick().sigmoid() * pick().tanh(),
            lambda: pick().relu(),
            bands,
            inner if nested else pick,
        ]
        for k in rng.integers(len(makers), size=rng.integers(6)):
            values.append(makers[k]())
        return pick(), [pick() for _ in states]

    return step


def repeated(step, xs, states):
    shapes = [(WIDTH,)] * (1 + len(states))
    return TracedStep.trace(step, shapes, xs.builder.for_step).repeat(xs, states)


def unrolled(step, xs, states):
    rows = []
    for t in range(xs.shape[0]):
        y, states = step(xs[t], states)
        rows.append(y)
    return xs.builder.stack(rows), states


@pytest.mark.parametrize("seed", range(60))
def test_copies_of_a_step_compute_what_its_unrolling_does(seed):
    rng = np.random.default_rng(seed)
    steps, states = rng.integers(1, 6), rng.integers(4)
    kept = rng.integers((steps + states) * WIDTH, size=rng.integers(1, 5))

    def build(run, x):
        first = [x[0].tanh(), x.builder.tensor(np.zeros(WIDTH)), x[-1]][:states]
        ys, last = run(random_step(seed, True), x, first)
        return x.builder.concatenate([ys.reshape(-1), *last])[kept] + 1

    graph = traced((steps, WIDTH), lambda x: build(repeated, x))
    box, program = around(graph, 1e-9), lower(graph)
    expected = traced((steps, WIDTH), lambda x: build(unrolled, x)).evaluate(box.centre)
    np.testing.assert_allclose(graph.evaluate(box.centre), expected, rtol=1e-12)
    ranges = star_ranges(program, box)
    low, high = ranges.lower[program.outputs], ranges.upper[program.outputs]
    assert ((low <= expected) & (expected <= high) & (high - low < 1e-5)).all()
