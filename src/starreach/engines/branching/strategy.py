"""What the driver needs of a branching strategy, and the queue of each one's open branches.

A strategy only splits and bounds. Its `Frontier` keeps the open branches in order, gives the bound
over the whole set and the share that is proved at any moment, and forecasts how much work is left.
"""

import heapq
import math
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.clock import Deadline
from starreach.base.rounding import down, up
from starreach.engines.heuristics import HEURISTICS
from starreach.perturbations.distribution import Mass
from starreach.sets.box import Box

#: A forecast goes up to this many doublings of the work, where it no longer tells strategies apart.
MAX_DOUBLINGS = 100.0


class Branch(NamedTuple):
    """A part of the set.

    Attributes:
        lower: A lower bound on each clause over this part, of shape [clauses]. The driver raises
            it in place by what other strategies prove.
        content: Which part this is. Only the strategy that made the branch can read it.
        skipped: The share of its pass that was left out because the bounds had blown up.
        rank: The branch with the lowest rank is split first. None puts the weakest bound first.
    """

    lower: Floats
    content: Any
    skipped: float = 0.0
    rank: float | None = None


class Progress(NamedTuple):
    """What became of some branches. Each of their points is in `open` or is bounded by `closed`.

    Attributes:
        open: The branches that are left to split.
        closed: A lower bound on each clause, or on all, over the parts that are no longer open.
        bounded: How many branches were bounded.
        candidates: Parameters at which the property may fail. The driver replays them.
    """

    open: list[Branch]
    closed: Floats | float
    bounded: int
    candidates: list[Floats]


class BranchingStrategy(Protocol):
    """One way to split a set. `explore` may run in several workers at once.

    Attributes:
        needs_processes: Whether it holds the interpreter's lock, so that threads cannot share it.
        prior: Its share of the time beside the other strategies, until their gains are measured.
        branch_bytes: About how much memory one open branch takes.
    """

    needs_processes: bool
    prior: float
    branch_bytes: int

    def roots(self, lower: Floats, deadline: Deadline) -> Progress:
        """Cover the whole set with branches, given these known bounds on the clauses."""

    def explore(self, stack: list[Branch], seconds: float, deadline: Deadline) -> Progress:
        """Go depth first from the stack's last branch, for about `seconds` and at least once."""

    def attack_start(self, branch: Branch) -> tuple[Floats, Box] | None:
        """Return where an attack on the branch should start, and a box around the branch."""


@runtime_checkable
class BoxStrategy(Protocol):
    """A `BranchingStrategy` whose branches may be boxes, so that the open part can be measured."""

    def box_around(self, branch: Branch) -> Box | None:
        """Return a box of the problem's parameters that holds all of the branch, if it has one."""


class BoxSplitting(BranchingStrategy, BoxStrategy, Protocol):
    """A strategy whose branches are boxes, with a `content` that suits any property."""

    def split(self, branch: Branch, deadline: Deadline) -> Progress:
        """Split a branch once, and bound its halves."""


def doublings_left(root: float, deficits: Floats, done: int) -> float:
    """Estimate log₂ of the number of branches still to be bounded, from what splits have gained.

    If each split gains g, a branch with deficit d costs 2^(d/g) bounds. We take the g for which the
    root's cost equals the work that is done plus the cost of the open branches.

    Args:
        root: The deficit of the whole set, as `Frontier` defines it.
        deficits: The deficit of each open branch.
        done: How many branches have been bounded.
    """
    counts, edges = np.histogram(np.minimum(deficits / root, 1.0), 128, (0.0, 1.0))
    depths = np.geomspace(1.0, MAX_DOUBLINGS, 48)  # These are the candidates for root / g.
    left = np.exp2(np.outer(depths, edges[1:] - 0.5 / 128)) @ counts
    fits = np.flatnonzero(np.exp2(depths) >= done + left)
    return math.log2(left[fits[0]] + 1) if len(fits) else MAX_DOUBLINGS


class Frontier:
    """The open branches of one strategy.

    A branch's *deficit* is log₂(1 − bound / scale), which is about the number of times that its
    error must be halved. The branch with the largest deficit is split first. Once the queue has
    filled its memory, the search goes on depth first. After `turn_to_largest`, the branch that
    holds the largest share of the set is split first. A proof needs every branch, so the order does
    not delay it, but the order decides how much of the set is proved when the time is up.

    Args:
        strategy: The strategy that makes and splits the branches.
        clauses: How many clauses the property has.
        scale: An estimate of the true margin's size.
        in_order: Whether to split the branch with the earliest open clause first. That suits a
            stream whose steps each get a verdict, as its late steps may be out of reach.
        mass: Bounds the share of the set in a box. Without it, nothing is measured.
    """

    def __init__(
        self,
        strategy: BranchingStrategy,
        clauses: int,
        scale: float,
        in_order: bool = False,
        mass: Callable[[Box], Mass] | None = None,
    ) -> None:
        self.strategy, self._scale, self._in_order = strategy, scale, in_order
        self.started = False
        self.seconds, self.count = 0.0, 0
        #: This is log₂ of the milliseconds that are still needed, once there is an estimate.
        self.forecast: float | None = None
        self._order = count(0, -1)
        self._heap: list[tuple[float, int, float, Branch]] = []
        self._stack: list[Branch] = []
        self._lent: dict[int, list[Branch]] = {}
        self._closed = np.full(clauses, np.inf)
        self._root = 0.0
        self._boxes = strategy if isinstance(strategy, BoxStrategy) else None
        self._mass, self._largest_first = mass, False
        #: An upper bound on the share of the set that has left the queue without a proof.
        self._abandoned = 0.0

    @property
    def waiting(self) -> int:
        return len(self._heap) + len(self._stack)

    @property
    def finished(self) -> bool:
        return self.started and not self.waiting and not self._lent

    @property
    def top(self) -> Branch | None:
        """The branch that most needs an attack."""
        if self._largest_first and self._heap:
            return max(self._heap, key=lambda entry: entry[2])[-1]
        return self._heap[0][-1] if self._heap else None

    def _size(self, branch: Branch) -> float:
        """Return an upper bound on the share of the set that lies in a branch."""
        box = self._boxes and self._mass and self._boxes.box_around(branch)
        return self._mass(box).high if self._mass and box else 1.0

    def turn_to_largest(self) -> None:
        """Order the branches by size from now on, if they have one."""
        if self._largest_first or self._in_order or not self._heap:
            return
        if self._size(self._heap[-1][-1]) < 1:
            self._largest_first = True
            self._heap = [(-self._size(entry[-1]), *entry[1:]) for entry in self._heap]
            heapq.heapify(self._heap)

    def proved_share(self, known: Floats) -> float:
        """Bound from below the share of the set on which every clause is proved.

        Each point of the set is proved, lies in a waiting branch or was abandoned. So only those
        two are measured, and what domain contraction has cut off counts as proved by itself.

        Args:
            known: Bounds on the clauses over the whole set.
        """
        if not (self.started and self._boxes and self._mass) or self._lent:
            return 0.0
        sized = [(branch, None) for branch in self._stack] + [
            (branch, -rank if self._largest_first else None) for rank, _, _, branch in self._heap
        ]
        unproved = self._abandoned
        for branch, size in sized:
            if np.maximum(branch.lower, known).min() <= 0:
                unproved = math.nextafter(unproved + (size or self._size(branch)), math.inf)
            if unproved >= 1:
                return 0.0
        return float(down(1 - unproved))

    def _deficit(self, branch: Branch) -> float:
        lack = max(-float(branch.lower.min()), 0.0) / self._scale
        deficit = math.log2(1 + lack) if lack < math.inf else HEURISTICS.unbounded_deficit
        return deficit + HEURISTICS.skipped_deficit * branch.skipped

    def lend(self, most: int, known: Floats) -> list[Branch]:
        """Take open branches out of the queue. They count towards `lower` until `take_back`.

        Args:
            most: The greatest number of branches to take.
            known: Bounds on the clauses over the whole set. They may close some branches.

        Returns:
            A stack, whose last branch was the first in the queue.
        """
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
        """Replace the list that `lend` returned by what became of its branches in `seconds`."""
        del self._lent[id(lent)]
        self._closed = np.minimum(self._closed, progress.closed)
        if np.min(progress.closed) <= 0:
            lost = sum(map(self._size, lent)) * (1 + 1e-9) if self.started else 1.0
            self._abandoned = float(up(self._abandoned + lost))
        self.seconds, self.count = self.seconds + seconds, self.count + progress.bounded
        for branch in progress.open:
            deficit = self._deficit(branch)
            self._root = self._root if self.started else max(self._root, deficit, 1e-9)
            if len(self._heap) * self.strategy.branch_bytes < HEURISTICS.frontier_bytes:
                rank = -deficit if branch.rank is None else branch.rank
                rank = int(np.argmax(branch.lower <= 0)) if self._in_order else rank
                rank = -self._size(branch) if self._largest_first else rank
                heapq.heappush(self._heap, (rank, next(self._order), deficit, branch))
            else:
                self._stack.append(branch)
        self.started = True

    def lower(self) -> Floats:
        """Return the proved bound on each clause over the whole set."""
        if not self.started:
            return np.full(len(self._closed), -np.inf)
        lent = [branch for branches in self._lent.values() for branch in branches]
        waiting = [*lent, *self._stack, *(entry[-1] for entry in self._heap)]
        return np.asarray(np.min([self._closed, *(branch.lower for branch in waiting)], axis=0))

    def renew_forecast(self) -> None:
        if self._heap and self.count > 2:
            deficits = np.array([entry[2] for entry in self._heap])
            each = 1000 * self.seconds / self.count
            left = doublings_left(self._root, deficits, self.count)
            self.forecast = math.log2(2 + each * 2**left)
