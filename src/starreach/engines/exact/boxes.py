"""Branching on the inputs, which is far faster than on neurons while the inputs are few."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.clock import Deadline
from starreach.base.rounding import TINY
from starreach.engines.exact.kernels import explore, probe
from starreach.engines.exact.network import Network
from starreach.engines.exact.search import Progress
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


class Branch(NamedTuple):
    """The kernel's row, a view of its bounds on the clauses, and its place in the queue."""

    row: Floats
    bounds: Floats
    promise: float


class BoxExplorer:
    workers, turn = "threads", 0.1  # the kernel releases the interpreter's lock

    def __init__(self, network: Network, free: Ints, box: Box) -> None:
        self._network, self._free, self._centre = network, free, box.centre.ravel()
        self._low, self._high = box.lower.ravel()[free], box.upper.ravel()[free]
        self._rng = np.random.default_rng(0)
        self._budget = max(WORK // max(int((network.stop - network.start).sum()), 2000), 1)
        self._lowest = np.inf
        self.branch_bytes = 16 * len(network.bias) + 500

    def branch(self, row: Floats) -> Branch:
        """Low margins go first, but so do large boxes: a plateau must not starve the rest."""
        n, d = len(self._network.bias), self._network.inputs
        log_volume = np.log(row[n : n + d] - row[:d] + TINY).sum()
        return Branch(row, row[2 * n : -1], np.log(abs(row[-1]) + TINY) - BREADTH * log_volume)

    def explore(self, stack: list[Branch], seconds: float, deadline: Deadline) -> Progress:
        pause, settled, suspects = Deadline(min(seconds, deadline.left)), np.inf, []
        height = len(stack)
        if not height:
            return Progress([], settled, [])
        rows = np.empty((height + 64, len(stack[0].row)))
        rows[:height] = [branch.row for branch in stack]
        while True:
            suspect = np.full(len(self._free) + 1, np.inf)
            share = self._rng.uniform(-0.25, 1.25, (PROBES * self._budget, len(self._free))).clip(
                0, 1
            )
            probe(self._network, self._low * (1 - share) + self._high * share, suspect)
            floor = max(FLOOR * min(self._lowest, suspect[-1]), TINY)
            height, dropped = explore(self._network, rows, height, self._budget, floor, suspect)
            settled, self._lowest = min(settled, dropped), min(self._lowest, suspect[-1])
            if suspect[-1] <= 0:
                suspects.append(self._centre.copy())
                suspects[-1][self._free] = suspect[:-1]
            if suspects or height in (0, len(rows)) or pause.passed:
                break
        return Progress([self.branch(row.copy()) for row in rows[:height]], settled, suspects)
