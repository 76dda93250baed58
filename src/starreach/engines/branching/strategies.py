"""Which trees a problem gets."""

import numpy as np

from starreach.base import clock
from starreach.base.clock import Deadline
from starreach.engines.attack import Attack
from starreach.engines.branching.driver import Search
from starreach.engines.branching.strategy import Tree
from starreach.engines.findings import Findings
from starreach.engines.problem import Problem

#: Up to this many parameters, halving does all that a cut could, in a fraction of the time.
NO_CUTS = 4


def _neuron_trees(problem: Problem, deadline: Deadline) -> list[Tree]:
    """The search by LP, which is complete, and those compiled ones that the network allows."""
    with clock.paused():
        from starreach.engines.branching.relu_splitting import relu_trees
        from starreach.engines.branching.relu_splitting_lp import LpReluSplitting
        from starreach.engines.domains import star_lp as lp
    if (walk := lp.walk_for(problem, deadline)).overflowed:
        return []
    return [*relu_trees(walk, problem), LpReluSplitting(walk, problem)]


def _star_trees(problem: Problem, attack: Attack, scale: float, cuts: bool) -> list[Tree]:
    with clock.paused():
        from starreach.engines.branching.hyperplanes.tree import HyperplaneSplitting
        from starreach.engines.branching.input_splitting import halving_trees
    trees = halving_trees(problem, attack, scale)
    return [*trees, HyperplaneSplitting(problem)] if cuts and len(problem.free) > NO_CUTS else trees


def search_for(findings: Findings, attack: Attack, deadline: Deadline) -> Search:
    problem = findings.problem
    # The attack's margin is the best guess at the true one, unless it is all but 0.
    lack = -float(findings.lower[findings.open].min())
    least = 1e-4 * lack if 0 < lack < np.inf else 1e-9
    scale = float(np.clip(np.abs(attack.best[findings.open]).min(), least, 1e100))
    if problem.settings.method == "exact-star":
        trees = _neuron_trees(problem, deadline)
    elif problem.program.is_piecewise_linear() and not problem.has_large_ball:
        trees = _neuron_trees(problem, deadline)
        if not any(tree.prior >= 1 and not tree.needs_processes for tree in trees):
            trees += _star_trees(problem, attack, scale, cuts=False)
    else:
        trees = _star_trees(problem, attack, scale, cuts=True)
    return Search(findings, trees, attack, scale)
