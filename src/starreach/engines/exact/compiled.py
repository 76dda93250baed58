"""The compiled searches. They solve no LP, so a branch costs microseconds, not milliseconds."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.clock import Deadline
from starreach.base.rounding import TINY
from starreach.engines.exact.kernels import explore, probe
from starreach.engines.exact.network import Network
from starreach.engines.exact.search import Progress
from starreach.engines.exact.substitution import BOUND, LOWER, UPPER, WORK_ROWS, tighten
from starreach.specs.box import Box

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


class Branch(NamedTuple):
    """The kernel's table, a view of its bounds on the clauses, and its place in the queue."""

    table: Floats
    bounds: Floats
    promise: float


def weight_count(network: Network) -> int:
    return int((network.stop - network.start).sum())


def can_tighten(network: Network) -> bool:
    return weight_count(network) * (len(network.bias) - network.inputs) <= MAX_TIGHTENING


class CompiledExplorer:
    """With `boxes` it halves inputs, which suits few of them. Otherwise it cuts neurons."""

    workers, turn = "threads", 0.1  # the kernel releases the interpreter's lock

    def __init__(self, network: Network, free: Ints, box: Box, *, boxes: bool) -> None:
        self._network, self._free, self._boxes = network, free, boxes
        self._centre = box.centre.ravel()
        self._low, self._high = box.lower.ravel()[free], box.upper.ravel()[free]
        self._rng = np.random.default_rng(0)
        self._budget = max(WORK // max(weight_count(network), 2000), 1)
        self._lowest = np.inf
        self.branch_bytes = 40 * len(network.bias) + 500

    def roots(self, ranges: Floats, bounds: Floats) -> list[Branch]:
        """Clauses share their boxes, but each needs its own neurons cut."""
        n = len(self._network.bias)
        table = np.vstack([ranges, ranges[UPPER] > -ranges[LOWER], np.zeros((2, n))])
        table[BOUND, : len(bounds)] = bounds
        if self._boxes:
            return [self._branch(table)]
        if can_tighten(self._network):
            tighten(self._network, table, np.zeros((WORK_ROWS, n)), np.zeros((n, 0)))
        roots = [self._branch(table.copy()) for _ in bounds]
        for clause, root in enumerate(roots):
            root.bounds[np.arange(len(bounds)) != clause] = np.inf
        return roots

    def _branch(self, table: Floats) -> Branch:
        bounds = table[BOUND, : len(self._network.clauses) - 1]
        if not self._boxes:
            return Branch(table, bounds, bounds.min())
        # Low margins go first, but so do large boxes: a plateau must not starve the rest.
        log_volume = np.log((table[UPPER] - table[LOWER])[: len(self._free)] + TINY).sum()
        return Branch(table, bounds, np.log(abs(table[BOUND, -1]) + TINY) - BREADTH * log_volume)

    def explore(self, stack: list[Branch], seconds: float, deadline: Deadline) -> Progress:
        pause, settled, suspects = Deadline(min(seconds, deadline.left)), np.inf, []
        net, height = self._network, len(stack)
        tables = np.empty((height + 64, BOUND + 1, len(net.bias)))
        for k, branch in enumerate(stack):
            tables[k] = branch.table
        while True:
            suspect = np.full(net.inputs + 1, np.inf)
            share = self._rng.uniform(-0.25, 1.25, (PROBES * self._budget, net.inputs)).clip(0, 1)
            probe(net, self._low * (1 - share) + self._high * share, suspect)
            floor = max(FLOOR * min(self._lowest, suspect[-1]), TINY)
            height, least = explore(net, tables, height, self._budget, floor, self._boxes, suspect)
            settled, self._lowest = min(settled, least), min(self._lowest, suspect[-1])
            if suspect[-1] <= 0:
                suspects.append(self._centre.copy())
                suspects[-1][self._free] = suspect[:-1]
            if suspects or height in (0, len(tables)) or pause.passed:
                break
        return Progress([self._branch(t.copy()) for t in tables[:height]], settled, suspects)
