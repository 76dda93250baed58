"""Each branch's bound holds on that branch, whichever branches were bounded before it."""

import numpy as np

from starreach.base.clock import Deadline
from starreach.engines.branching.relu_splitting_deeppoly import DeepPolyReluSplitting
from starreach.engines.domains import deeppoly
from starreach.relaxations.polygon import XL
from starreach.sets.box import Box
from tests.engines.branching.test_search import above
from tests.networks import heuristics, points, problem, traced


@heuristics(chord_yield=1e9)
def test_no_branch_is_bounded_above_a_point_inside_it():
    deepest = 0
    for seed in range(6):
        rng = np.random.default_rng(seed)
        weight, bias = rng.normal(size=(6, 3)), rng.normal(size=6) / 4
        out = -rng.random((1, 6))  # Every ReLU is bounded by its chord.
        graph = traced((3,), lambda x, w=weight, b=bias, o=out: x.linear(w, b).relu().linear(o))
        x = points(box := Box(-np.ones(3), np.ones(3)), 2000)
        z, y = x @ weight.T + bias, graph.evaluate(x)[:, 0]
        analysis = deeppoly.analyse(problem(above(graph, box, 0)), Deadline())
        strategy = DeepPolyReluSplitting(analysis, 0, 1.02 * y.min())
        stack = strategy.roots(np.full(1, -np.inf), Deadline()).open
        while stack:
            path, inside = stack[-1].content, np.ones(len(x), bool)
            for k, column, _ in path.splits:
                inside &= (z[:, strategy._kinks[k]] > 0) == (column == XL)
            assert strategy._bound(path, Deadline()) <= y[inside].min(initial=np.inf)
            stack = strategy.explore(stack, 0.0, Deadline()).open
            deepest = max(deepest, len(path.splits))
    assert deepest > 2
