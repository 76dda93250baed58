"""The compiled searches. They solve no LP, so a branch costs microseconds, not milliseconds."""

from __future__ import annotations

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.clock import Deadline
from starreach.base.rounding import TINY
from starreach.engines.branching.relu_splitting_kernel import explore, probe
from starreach.engines.branching.strategy import Branch, Progress, Tree
from starreach.engines.domains.relu.network import Network, network_of
from starreach.engines.domains.relu.substitution import BOUND, LOWER, UPPER, WORK_ROWS, tighten
from starreach.engines.domains.star_lp.walk import Walk
from starreach.engines.problem import Problem
from starreach.sets.box import Box

#: Parts of a box are dropped once their margin is above this share of the lowest one seen.
FLOOR = 1e-3
#: How much a box's volume counts against its margin, on a log scale.
BREADTH = 0.3
#: Random points tried for each branch. A third of their coordinates lie on the faces of the box,
#: where a piecewise-linear margin is often least and where halving arrives last.
PROBES = 3
#: A call of the kernel takes about this many weights times branches: some milliseconds.
WORK = 1_000_000
#: Tightening every range cannot be interrupted, so is done only up to this many multiplications.
MAX_TIGHTENING = 1e9
#: Halving and cutting neurons start with equal shares at this many inputs. Past the second number
#: halving is not tried.
FEW_INPUTS, MAX_BOX_INPUTS = 9, 48


def weight_count(network: Network) -> int:
    return int((network.stop - network.start).sum())


def can_tighten(network: Network) -> bool:
    return weight_count(network) * (len(network.bias) - network.inputs) <= MAX_TIGHTENING


class ReluSplitting:
    """With `boxes` it halves inputs, which suits few of them. Otherwise it cuts neurons."""

    needs_processes = False

    def __init__(
        self, network: Network, free: Ints, ranges: Floats, box: Box, boxes: bool, prior: float
    ) -> None:
        self._network, self._free, self._ranges = network, free, ranges
        self._boxes, self.prior = boxes, prior
        self._centre = box.centre.ravel()
        self._low, self._high = box.lower.ravel()[free], box.upper.ravel()[free]
        self._rng = np.random.default_rng(0)
        self._budget = max(WORK // max(weight_count(network), 2000), 1)
        self._lowest = np.inf
        self.branch_bytes = 40 * len(network.bias) + 500

    def roots(self, lower: Floats, deadline: Deadline) -> Progress:
        """Clauses share their boxes, but each needs its own neurons cut."""
        n, ranges = len(self._network.bias), self._ranges
        table = np.vstack([ranges, ranges[UPPER] > -ranges[LOWER], np.zeros((2, n))])
        table[BOUND, : len(lower)] = lower
        if self._boxes:
            return Progress([self._branch(table)], np.inf, 0, [])
        if can_tighten(self._network):
            tighten(self._network, table, np.zeros((WORK_ROWS, n)), np.zeros((n, 0)))
        roots = [self._branch(table.copy()) for _ in lower]
        for clause, root in enumerate(roots):
            root.lower[np.arange(len(lower)) != clause] = np.inf
        return Progress(roots, np.inf, 0, [])

    def weak_spot(self, branch: Branch) -> None:
        """The kernel tries points of its own in place of an attack."""

    def _branch(self, table: Floats) -> Branch:
        bounds = table[BOUND, : len(self._network.clauses) - 1]
        if not self._boxes:
            return Branch(bounds, table)
        # Low margins go first, but so do large boxes: a plateau must not starve the rest.
        log_volume = np.log((table[UPPER] - table[LOWER])[: len(self._free)] + TINY).sum()
        return Branch(
            bounds, table, rank=np.log(abs(table[BOUND, -1]) + TINY) - BREADTH * log_volume
        )

    def explore(self, stack: list[Branch], seconds: float, deadline: Deadline) -> Progress:
        pause, count, suspects = Deadline(min(seconds, deadline.left)), 0, []
        closed = np.full(len(self._network.clauses) - 1, np.inf)
        net, height = self._network, len(stack)
        tables = np.empty((height + 64, BOUND + 1, len(net.bias)))
        for k, branch in enumerate(stack):
            tables[k] = branch.content
        while True:
            suspect = np.full(net.inputs + 1, np.inf)
            share = self._rng.uniform(-0.25, 1.25, (PROBES * self._budget, net.inputs)).clip(0, 1)
            probe(net, self._low * (1 - share) + self._high * share, suspect)
            floor = max(FLOOR * min(self._lowest, suspect[-1]), TINY)
            height, least, done = explore(
                net, tables, height, self._budget, floor, self._boxes, suspect
            )
            closed, count = np.minimum(closed, least), count + done
            self._lowest = min(self._lowest, suspect[-1])
            if suspect[-1] <= 0:
                suspects.append(self._centre.copy())
                suspects[-1][self._free] = suspect[:-1]
            if suspects or height in (0, len(tables)) or pause.passed:
                break
        return Progress([self._branch(t.copy()) for t in tables[:height]], closed, count, suspects)


def relu_trees(walk: Walk, problem: Problem) -> list[Tree]:
    """The compiled trees, if the program is a ReLU network that fits their kernel."""
    program = walk.program
    plain = walk.moving and program.is_piecewise_linear(walk.moving)
    if not plain or problem.settings.max_stars or (built := network_of(walk, problem.prop)) is None:
        return []
    few = len(problem.free)
    trees: list[Tree] = [
        ReluSplitting(*built, problem.box, False, min((few / FEW_INPUTS) ** 8, 1.0))
    ]
    if few <= MAX_BOX_INPUTS and can_tighten(built[0]):
        trees.append(
            ReluSplitting(*built, problem.box, True, min((FEW_INPUTS / max(few, 1)) ** 2, 1.0))
        )
    return trees
