"""Branch and bound over several trees at once: anytime, in bounded memory, on several workers.

Every tree covers the whole set, and a clause that one has proved is done for all. Time goes to the
tree that, by what its splits have gained so far, will finish first.
"""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.clock import Deadline
from starreach.engines.attack import Attack
from starreach.engines.branching.frontier import Frontier
from starreach.engines.branching.pools import Pools
from starreach.engines.branching.strategy import Branch, Progress, Tree
from starreach.engines.domains import Bounds
from starreach.engines.findings import Findings

#: Every tree keeps this much of the best one's time, since a forecast can be wrong.
LEAST_SHARE = 0.04
#: A tree's share falls with this power of its forecast.
KEENNESS = 5
#: Forecasts and bounds are renewed whenever the time spent has grown by this factor.
REVIEW = 1.15
#: The share of the time that goes to attacks inside open branches, and the steps of each.
ATTACK_SHARE, ATTACK_STEPS = 0.1, 15
#: Every tree and the attack start as if they had had this many seconds, so the likeliest go first.
HEAD_START = 0.01


class _Workers(NamedTuple):
    #: How long a tree runs alone before they pay, and how long a turn then lasts, in seconds.
    after: float
    turn: float
    branches: int


THREADS, PROCESSES = _Workers(0.02, 0.02, 2), _Workers(1.0, 0.5, 8)
#: A turn lasts at least this share of its tree's time so far, as each hand-over idles a worker.
TURN_SHARE = 0.03


def _turn(tree: Tree, stack: list[Branch], seconds: float, left: float) -> tuple[Progress, float]:
    began = clock.now()  # each thread and process has a clock of its own
    return tree.explore(list(stack), seconds, Deadline(left)), clock.now() - began


class Search:
    """A search that can be paused and resumed. `scale` is about the size of the true margin."""

    def __init__(self, findings: Findings, trees: list[Tree], attack: Attack, scale: float) -> None:
        self._findings, self._attack = findings, attack
        self._jobs = findings.problem.settings.jobs
        self._frontiers = [
            Frontier(tree, len(findings.lower), scale, findings.each) for tree in trees
        ]
        self._running: dict[Future[tuple[Progress, float]], tuple[Frontier, list[Branch]]] = {}
        self._in_processes: set[Frontier] = set()
        self._seconds, self._attacking, self._next_review = 0.0, HEAD_START / 4, 0.0

    def shares(self) -> list[float]:
        """Each tree's share of the time, against the best one's."""
        trees = self._frontiers
        best = min((f.forecast for f in trees if f.forecast is not None), default=None)
        lead = [(best / f.forecast) ** KEENNESS if best and f.forecast else 1.0 for f in trees]
        # The prior stands for what the forecasts cannot tell apart.
        weights = [
            x * f.tree.prior ** (0.5 if f.forecast else 1) for x, f in zip(lead, trees, strict=True)
        ]
        return [max(weight / max(weights), LEAST_SHARE) for weight in weights]

    def _choose(self) -> Frontier | None:
        busy = [frontier for frontier, _ in self._running.values()]
        turns = {
            (f.seconds + HEAD_START * (1 + busy.count(f))) / share: f
            for f, share in zip(self._frontiers, self.shares(), strict=True)
            if (f.waiting or not f.started) and not (f in busy and self._is_confined(f))
        }
        return turns[min(turns)] if turns else None

    def _is_confined(self, frontier: Frontier) -> bool:
        """Whether only one thread at a time may run this tree."""
        return frontier.tree.needs_processes and frontier not in self._in_processes

    def _workers(self, frontier: Frontier, pools: Pools, deadline: Deadline) -> _Workers:
        """Processes take seconds to start, so are for a tree that one thread cannot serve."""
        if self._jobs > 1 and self._is_confined(frontier):
            shares = self.shares()
            due = self._jobs * shares[self._frontiers.index(frontier)] / sum(shares)
            pays = due > 1.5 and min(frontier.seconds, deadline.left / 3) > PROCESSES.after
            if pays and pools.has_processes():
                self._in_processes.add(frontier)
        return PROCESSES if frontier in self._in_processes else THREADS

    def _publish(self, frontier: Frontier) -> None:
        # A refuted clause is no longer bounded in the branches.
        findings = self._findings
        findings.add(Bounds(np.where(findings.refuted, -np.inf, frontier.lower())))

    def _take_back(
        self, frontier: Frontier, lent: list[Branch], progress: Progress, seconds: float
    ) -> None:
        findings = self._findings
        frontier.take_back(lent, progress, seconds)
        findings.branches += progress.bounded
        self._seconds += seconds
        for suspect in progress.suspects:
            if not findings.settled:
                findings.replay(suspect)
        if frontier.finished:
            self._publish(frontier)
            self._frontiers.remove(frontier)
        elif self._seconds > self._next_review:
            self._next_review = REVIEW * self._seconds
            for each in self._frontiers:
                each.review()
                self._publish(each)

    def _attack_weakest(self, frontier: Frontier, deadline: Deadline) -> None:
        findings, branch = self._findings, frontier.top
        if branch is None or self._attacking > ATTACK_SHARE * self._seconds / self._jobs:
            return
        clauses = np.flatnonzero((branch.lower <= 0) & findings.open)
        if len(clauses) and (spot := frontier.tree.weak_spot(branch)) is not None:
            began = clock.now()
            self._attack.from_point(spot[0], clauses, ATTACK_STEPS, deadline, spot[1])
            self._attacking += clock.now() - began

    def _start(self, frontier: Frontier, pools: Pools, deadline: Deadline) -> None:
        """Give the tree a turn: here and now, or in a worker."""
        findings, tree, began = self._findings, frontier.tree, clock.now()
        known = np.where(findings.refuted, np.inf, findings.lower)
        workers = self._workers(frontier, pools, deadline)
        pays = self._jobs > 1 and frontier.seconds > workers.after
        if not frontier.started:
            lent = frontier.lend(0, known)
            self._take_back(frontier, lent, tree.roots(known, deadline), clock.now() - began)
        elif not (lent := frontier.lend(self._portion(frontier, workers, pays), known)):
            self._take_back(frontier, lent, Progress([], np.inf, 0, []), 0.0)
        elif pays:
            seconds = max(workers.turn, TURN_SHARE * frontier.seconds / self._jobs)
            pool = pools.threads if workers is THREADS else pools.processes
            turn = pool.submit(_turn, tree, lent, seconds, deadline.left)
            self._running[turn] = frontier, lent
        else:
            self._take_back(frontier, lent, *_turn(tree, lent, 0.0, deadline.left))

    def _portion(self, frontier: Frontier, workers: _Workers, pays: bool) -> int:
        return max(min(workers.branches, frontier.waiting // self._jobs), 1) if pays else 1

    def _collect(self) -> None:
        for turn in wait(self._running, return_when=FIRST_COMPLETED).done:
            self._take_back(*self._running.pop(turn), *turn.result())

    def run(self, deadline: Deadline) -> None:
        """Search until the query is settled, every tree has ended or the time is up."""
        findings = self._findings
        with Pools(self._jobs) as pools:
            while self._frontiers and not (findings.settled or deadline.passed):
                frontier = self._choose() if len(self._running) < self._jobs else None
                if frontier is None:
                    self._collect()
                    continue
                self._attack_weakest(frontier, deadline)
                if not findings.settled:
                    self._start(frontier, pools, deadline)
            while self._running:
                self._collect()
        for frontier in self._frontiers:
            self._publish(frontier)
