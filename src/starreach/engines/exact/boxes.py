"""Branching on the inputs, which is far faster than on neurons while the inputs are few."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.clock import Deadline
from starreach.base.rounding import TINY
from starreach.engines.exact.kernels import explore
from starreach.engines.exact.network import Network
from starreach.engines.exact.search import Progress

#: Parts of a box are dropped once their margin is above this share of the lowest one seen.
FLOOR = 1e-3
#: A call of the kernel takes about this many weights times branches: some milliseconds.
WORK = 1_000_000


class Branch(NamedTuple):
    """The kernel's row, and a view of its bounds on the clauses."""

    row: Floats
    bounds: Floats

    @property
    def promise(self) -> float:
        return float(self.row[-1])


class BoxExplorer:
    workers, turn = "threads", 0.1  # the kernel releases the interpreter's lock

    def __init__(self, network: Network, free: Ints, centre: Floats) -> None:
        self._network, self._free, self._centre = network, free, centre
        self._budget = max(WORK // max(int((network.stop - network.start).sum()), 2000), 1)
        self._lowest = np.inf
        self.branch_bytes = 16 * len(network.bias) + 500

    def branch(self, row: Floats) -> Branch:
        return Branch(row, row[2 * len(self._network.bias) : -1])

    def explore(self, stack: list[Branch], seconds: float, deadline: Deadline) -> Progress:
        pause, settled, suspects = Deadline(min(seconds, deadline.left)), np.inf, []
        height = len(stack)
        if not height:
            return Progress([], settled, [])
        rows = np.empty((height + 64, len(stack[0].row)))
        rows[:height] = [branch.row for branch in stack]
        while True:
            suspect = np.full(len(self._free) + 1, np.inf)
            floor = max(FLOOR * self._lowest, TINY)
            # The first call only looks for a margin, from which the floor is then taken.
            budget = self._budget if floor < np.inf else 1
            height, dropped = explore(self._network, rows, height, budget, floor, suspect)
            settled, self._lowest = min(settled, dropped), min(self._lowest, suspect[-1])
            if suspect[-1] <= 0:
                suspects.append(self._centre.copy())
                suspects[-1][self._free] = suspect[:-1]
            if suspects or height in (0, len(rows)) or pause.passed:
                break
        return Progress([self.branch(row.copy()) for row in rows[:height]], settled, suspects)
