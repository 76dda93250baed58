"""What input splitting chooses to bisect, and what it does when the bounds blow up."""

from dataclasses import replace

import numpy as np
import pytest

from starreach.base.clock import Deadline
from starreach.engines.branching.input_splitting import InputSplitting
from starreach.perturbations.inputs import InputSet, Limits
from starreach.properties.linear import Property
from starreach.sets.box import Box
from tests.engines.branching.test_search import above
from tests.networks import around, heuristics, lstm, points, problem, query, traced


def first_choice(posed):
    root = InputSplitting(posed, posed.free, 1.0).roots(np.full(1, -np.inf), Deadline())
    return root.open[0].content.branch["choice"]


def test_the_score_comes_from_the_property_and_not_from_an_input_constraint():
    """Parameters 0 and 1 lie in a half-plane and hardly matter. The bound is far below its atom."""
    graph = traced((3,), lambda x: x.tanh().linear(np.array([[0.1, 0.1, 1000.0]])))
    origin, cube = Box(np.zeros(3), np.zeros(3)), Box(-np.ones(3), np.ones(3))
    inputs = InputSet(origin, cube, np.eye(3), limits=Limits(np.array([[1.0, 1, 0]]), np.ones(1)))
    posed = problem(query(graph, inputs, Property.classified_as(1, 1)))
    assert first_choice(posed) == 2
    assert first_choice(replace(posed, own_prop=None)) < 2


@pytest.mark.parametrize("probes", [1, 1e9], ids=["finished", "skipped"])
def test_branches_whose_bounds_blow_up_still_cover_the_set(probes):
    graph = lstm(steps=8, units=4, gain=6)
    box = around(graph, 2.0 * (np.arange(24) < 2).reshape(8, 3))
    x = points(box)
    y, theta = graph.evaluate(x)[:, 0], x.reshape(len(x), -1)[:, :2]
    posed, margins = problem(above(graph, box, y.min() - 0.01)), y - y.min() + 0.01
    with heuristics(blow_up_probes=probes):
        strategy = InputSplitting(posed, posed.free, 0.01)
        progress = strategy.roots(np.full(1, -np.inf), Deadline())
        queue, closed, skipped = progress.open, progress.closed, 0.0
        for _ in range(12):
            skipped = max(skipped, queue[0].skipped)
            progress = strategy.explore([queue.pop(0)], 0.0, Deadline())
            queue, closed = queue + progress.open, np.minimum(closed, progress.closed)
    covered = margins >= closed
    for branch in queue:
        sides = branch.content.sides
        inside = ((sides["lower"] <= theta) & (theta <= sides["upper"])).all(axis=1)
        covered[inside] |= branch.lower <= margins[inside]
    assert covered.all()
    assert closed > 0
    assert skipped > 0
