"""Compiled branch and bound for small piecewise-linear networks, by ReLU or by input splitting.

It solves no LP, so a branch costs microseconds. The bound is a back-substitution with optimised
slopes α and multipliers β for the splits (`domains.relu`), after Wang, Zhang, Xu, Lin, Jana, Hsieh
and Kolter, "Beta-CROWN", NeurIPS 2021. This module moves branches in and out of the loop in
`relu_splitting_kernel`. A branch is a table with a column for each input, neuron and atom.
"""

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.clock import Deadline
from starreach.base.rounding import TINY
from starreach.engines.branching.relu_splitting_kernel import explore, try_points
from starreach.engines.branching.strategy import Branch, BranchingStrategy, Progress
from starreach.engines.domains.relu.network import ReluNetwork, network_of
from starreach.engines.domains.relu.substitution import BOUND, LOWER, UPPER, WORK_ROWS, tighten
from starreach.engines.domains.star_lp.walk import Walk
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.problem import Problem
from starreach.sets.box import Box


def _weight_count(network: ReluNetwork) -> int:
    return int((network.stop - network.start).sum())


def _can_tighten(network: ReluNetwork) -> bool:
    return (
        _weight_count(network) * (len(network.bias) - network.inputs) <= HEURISTICS.max_tightening
    )


class ReluSplitting:
    """A `BranchingStrategy` for a network in the form that the kernel takes.

    Args:
        network: The network, with the property's atoms as its last layer.
        free: The positions of its inputs among the problem's parameters.
        ranges: The lower and upper bound on each input, pre-activation and atom, [2, units].
        box: The problem's box.
        splits_inputs: Whether to bisect inputs, which suits few of them, or to split ReLUs.
        prior: The strategy's first share of the time.
    """

    needs_processes = False

    def __init__(
        self,
        network: ReluNetwork,
        free: Ints,
        ranges: Floats,
        box: Box,
        splits_inputs: bool,
        prior: float,
    ) -> None:
        self._network, self._free, self._ranges = network, free, ranges
        self._splits_inputs, self.prior = splits_inputs, prior
        self._box, self._centre = box, box.centre.ravel()
        self._low, self._high = box.lower.ravel()[free], box.upper.ravel()[free]
        self._rng = np.random.default_rng(0)
        self._budget = max(HEURISTICS.relu_call_work // max(_weight_count(network), 2000), 1)
        self._lowest = np.inf
        self.branch_bytes = 40 * len(network.bias) + 500

    def roots(self, lower: Floats, deadline: Deadline) -> Progress:
        """The clauses share their boxes, but each needs its own ReLUs split."""
        n, ranges = len(self._network.bias), self._ranges
        table = np.vstack([ranges, ranges[UPPER] > -ranges[LOWER], np.zeros((2, n))])
        table[BOUND, : len(lower)] = lower
        if self._splits_inputs:
            return Progress([self._branch(table)], np.inf, 0, [])
        if _can_tighten(self._network):
            tighten(self._network, table, np.zeros((WORK_ROWS, n)), np.zeros((n, 0)))
        roots = [self._branch(table.copy()) for _ in lower]
        for clause, root in enumerate(roots):
            root.lower[np.arange(len(lower)) != clause] = np.inf
        return Progress(roots, np.inf, 0, [])

    def attack_start(self, branch: Branch) -> None:
        """The kernel tries points of its own in place of an attack."""

    def box_around(self, branch: Branch) -> Box | None:
        if not self._splits_inputs:
            return None
        low, high, inputs = self._box.lower.copy(), self._box.upper.copy(), len(self._free)
        low[self._free], high[self._free] = branch.content[[LOWER, UPPER], :inputs]
        return Box(low, high)

    def _branch(self, table: Floats) -> Branch:
        bounds = table[BOUND, : len(self._network.clauses) - 1]
        # The box with the lowest margin that has been seen goes first.
        return Branch(bounds, table, rank=abs(table[BOUND, -1]) if self._splits_inputs else None)

    def explore(self, stack: list[Branch], seconds: float, deadline: Deadline) -> Progress:
        pause, count, candidates = Deadline(min(seconds, deadline.left)), 0, []
        closed = np.full(len(self._network.clauses) - 1, np.inf)
        net, height = self._network, len(stack)
        tables = np.empty((height + 64, BOUND + 1, len(net.bias)))
        for k, branch in enumerate(stack):
            tables[k] = branch.content
        steps = HEURISTICS.ascent_steps[0 if self._splits_inputs else 1]
        points = HEURISTICS.random_points * self._budget
        while True:
            candidate = np.full(net.inputs + 1, np.inf)
            # A third of the coordinates lie on the faces of the box, where a piecewise-linear
            # margin is often least and where bisection arrives last.
            share = self._rng.uniform(-0.25, 1.25, (points, net.inputs)).clip(0, 1)
            try_points(net, self._low * (1 - share) + self._high * share, candidate)
            floor = max(HEURISTICS.contraction_floor * min(self._lowest, candidate[-1]), TINY)
            height, least, done = explore(
                net, tables, height, self._budget, floor, self._splits_inputs, steps, candidate
            )
            closed, count = np.minimum(closed, least), count + done
            self._lowest = min(self._lowest, candidate[-1])
            if candidate[-1] <= 0:
                candidates.append(self._centre.copy())
                candidates[-1][self._free] = candidate[:-1]
            if candidates or height in (0, len(tables)) or pause.passed:
                break
        return Progress(
            [self._branch(t.copy()) for t in tables[:height]], closed, count, candidates
        )


def compiled_strategies(walk: Walk, problem: Problem) -> list[BranchingStrategy]:
    """Return the compiled strategies, if the program is a ReLU network that fits their kernel."""
    program = walk.program
    plain = walk.moving and program.is_piecewise_linear(walk.moving)
    if not plain or problem.settings.max_stars or (built := network_of(walk, problem.prop)) is None:
        return []
    # The two strategies start with equal shares just past the limit of few parameters.
    ratio = max(len(problem.free), 1) / (HEURISTICS.few_parameters + 1)
    strategies: list[BranchingStrategy] = [
        ReluSplitting(*built, problem.box, False, min(ratio**8, 1.0))
    ]
    if len(problem.free) <= HEURISTICS.max_split_parameters and _can_tighten(built[0]):
        strategies.append(ReluSplitting(*built, problem.box, True, min(ratio**-2, 1.0)))
    return strategies
