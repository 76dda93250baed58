"""The open branches of one tree, and an estimate of the time that they will take."""

import heapq
import math
from itertools import count

import numpy as np

from starreach.base.arrays import Floats
from starreach.engines.branching.strategy import Branch, Progress, Tree

#: Open branches wait in order until they fill this much; then the search goes on depth first.
MAX_BYTES = 2**26
#: The deficit of a branch with no finite bound, and what a wholly skipped pass adds to it.
UNBOUNDED, SKIPPED = 10.0, 6.0
#: Estimates end at this many doublings of the work, where they no longer tell trees apart.
HOPELESS = 100.0
#: The work left is never taken to be more than this power of the work done.
PATIENCE = 4


def doublings_left(root: float, deficits: Floats, done: int) -> float:
    """log₂ of the number of branches still to be bounded, from what splits have gained so far.

    If each split gains g, a branch with deficit d costs 2^(d/g). The g is taken for which the
    root's cost equals the branches that are `done` plus the cost of the open ones.
    """
    counts, edges = np.histogram(np.minimum(deficits / root, 1.0), 128, (0.0, 1.0))
    wholes = np.geomspace(1.0, HOPELESS, 48)  # candidates for root / g
    left = np.exp2(np.outer(wholes, edges[1:] - 0.5 / 128)) @ counts
    fits = np.flatnonzero(np.exp2(wholes) >= done + left)
    return math.log2(left[fits[0]] + 1) if len(fits) else HOPELESS


class Frontier:
    """`scale` is about the true margin, which turns a bound into a deficit: the bits it lacks.

    The weakest branch goes first. With `in_order`, where each clause counts for itself, it is the
    one with the earliest open clause: a stream's late steps may be out of reach.
    """

    def __init__(self, tree: Tree, clauses: int, scale: float, in_order: bool = False) -> None:
        self.tree, self._scale, self._in_order = tree, scale, in_order
        self.started = False
        self.seconds, self.count = 0.0, 0
        #: log₂ of the milliseconds that it is likely to need, once there is an estimate.
        self.forecast: float | None = None
        self._order = count(0, -1)
        self._heap: list[tuple[float, int, float, Branch]] = []
        self._stack: list[Branch] = []
        self._lent: dict[int, list[Branch]] = {}
        self._closed = np.full(clauses, np.inf)
        self._root = 0.0

    @property
    def waiting(self) -> int:
        return len(self._heap) + len(self._stack)

    @property
    def finished(self) -> bool:
        return self.started and not self.waiting and not self._lent

    @property
    def top(self) -> Branch | None:
        return self._heap[0][-1] if self._heap else None

    def _deficit(self, branch: Branch) -> float:
        lack = max(-float(branch.lower.min()), 0.0) / self._scale
        return (math.log2(1 + lack) if lack < math.inf else UNBOUNDED) + SKIPPED * branch.lost

    def lend(self, most: int, known: Floats) -> list[Branch]:
        """Up to `most` open branches, the first in line last, with `known` bounds taken up."""
        taken: list[Branch] = []
        while len(taken) < most and self.waiting:
            branch = self._stack.pop() if self._stack else heapq.heappop(self._heap)[-1]
            np.maximum(branch.lower, known, out=branch.lower)
            if branch.lower.min() > 0:
                self._closed = np.minimum(self._closed, branch.lower)
            else:
                taken.append(branch)
        taken.reverse()
        self._lent[id(taken)] = taken
        return taken

    def take_back(self, lent: list[Branch], progress: Progress, seconds: float) -> None:
        del self._lent[id(lent)]
        self._closed = np.minimum(self._closed, progress.closed)
        self.seconds, self.count = self.seconds + seconds, self.count + progress.bounded
        for branch in progress.open:
            deficit = self._deficit(branch)
            self._root = self._root if self.started else max(self._root, deficit, 1e-9)
            if len(self._heap) * self.tree.branch_bytes < MAX_BYTES:
                rank = -deficit if branch.rank is None else branch.rank
                rank = int(np.argmax(branch.lower <= 0)) if self._in_order else rank
                heapq.heappush(self._heap, (rank, next(self._order), deficit, branch))
            else:
                self._stack.append(branch)
        self.started = True

    def lower(self) -> Floats:
        """The proved bound on each clause, over the whole set."""
        if not self.started:
            return np.full(len(self._closed), -np.inf)
        lent = [branch for branches in self._lent.values() for branch in branches]
        waiting = [*lent, *self._stack, *(entry[-1] for entry in self._heap)]
        return np.asarray(np.min([self._closed, *(branch.lower for branch in waiting)], axis=0))

    def review(self) -> None:
        """Renew the forecast."""
        if self._heap and self.count > 2:
            deficits = np.array([entry[2] for entry in self._heap])
            each = 1000 * self.seconds / self.count
            left = doublings_left(self._root, deficits, self.count)
            # A few splits that gain nothing say little: the first ones often do not.
            left = min(left, PATIENCE * math.log2(2 * self.count))
            self.forecast = math.log2(2 + each * 2**left)
