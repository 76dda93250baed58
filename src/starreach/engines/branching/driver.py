"""The one branch-and-bound loop. It can be paused at any time, and runs in bounded memory.

It runs several branching strategies side by side, in turns. Each covers the whole set, and a clause
that one has proved is done for all. Most of the time goes to the strategy that, by what its splits
have gained so far, will finish first. A share goes to attacks inside the weakest branches, and
another to random draws. A search that is not forecast to finish turns to its largest branches.
"""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait

import numpy as np

from starreach.base import clock
from starreach.base.clock import Deadline
from starreach.engines.attack import Attack
from starreach.engines.branching.strategy import Branch, BranchingStrategy, Frontier, Progress
from starreach.engines.branching.workers import WorkerPools
from starreach.engines.domains import Bounds
from starreach.engines.findings import Findings
from starreach.engines.heuristics import HEURISTICS, WorkerTurns


def _turn(
    strategy: BranchingStrategy, stack: list[Branch], seconds: float, left: float
) -> tuple[Progress, float]:
    """Explore, and time it. Each worker has its own clock, so the deadline comes as `left`."""
    began = clock.now()
    return strategy.explore(list(stack), seconds, Deadline(left)), clock.now() - began


class BranchAndBound:
    """A search that adds its bounds and counterexamples to a query's findings.

    Args:
        findings: What is known of the query. The search raises its bounds.
        strategies: The ways to split the set.
        attack: The attack to run inside open branches. Without one, no counterexample is sought.
        scale: An estimate of the true margin's size.
        jobs: How many workers may explore at once.
    """

    def __init__(
        self,
        findings: Findings,
        strategies: list[BranchingStrategy],
        attack: Attack | None,
        scale: float = 1.0,
        jobs: int = 1,
    ) -> None:
        self._findings, self._attack, self._jobs = findings, attack, jobs
        mass = findings.mass if findings.sampler else None
        self._frontiers = [
            Frontier(each, len(findings.lower), scale, findings.per_clause, mass)
            for each in strategies
        ]
        self._running: dict[Future[tuple[Progress, float]], tuple[Frontier, list[Branch]]] = {}
        self._in_processes: set[Frontier] = set()
        self._sampling = HEURISTICS.head_start / 4
        self._seconds, self._attacking, self._next_review = 0.0, HEURISTICS.head_start / 4, 0.0

    def run(self, deadline: Deadline, is_enough: Callable[[], bool] = lambda: False) -> None:
        """Search until the query is settled, every strategy has ended or the time is up.

        Args:
            deadline: When to pause.
            is_enough: Says when to pause sooner.
        """
        findings = self._findings
        with WorkerPools(self._jobs) as pools:
            while self._frontiers and not (findings.settled or deadline.passed or is_enough()):
                frontier = self._choose() if len(self._running) < self._jobs else None
                if frontier is None:
                    self._collect(pools)
                    continue
                self._sample(deadline)
                self._attack_weakest(frontier, deadline)
                if not findings.settled:
                    self._give_turn(frontier, pools, deadline)
            while self._running:
                self._collect(pools)
        for frontier in self._frontiers:
            self._publish(frontier)

    def measure(self) -> None:
        """Add to the findings the share of the set that the best strategy has proved."""
        for frontier in self._frontiers:
            self._measure(frontier)

    def _measure(self, frontier: Frontier) -> None:
        findings = self._findings
        findings.proved_share = max(findings.proved_share, frontier.proved_share(findings.lower))

    def _will_not_finish(self) -> bool:
        """Whether, after a fair try, no strategy is forecast to end within the time-out."""
        timeout, spent = self._findings.problem.settings.timeout, self._seconds / self._jobs
        soonest = min((f.forecast for f in self._frontiers if f.forecast), default=0.0)
        is_late = 2**soonest / 1000 / self._jobs > timeout - spent
        return is_late and spent > HEURISTICS.largest_first_after * timeout

    def _shares(self) -> list[float]:
        """Return each strategy's share of the time, relative to the most promising one's."""
        best = min((f.forecast for f in self._frontiers if f.forecast), default=1.0)
        # Once there is a forecast, the prior only stands for what forecasts cannot tell apart.
        weights = [
            (best / f.forecast) ** HEURISTICS.forecast_power * f.strategy.prior**0.5
            if f.forecast
            else f.strategy.prior
            for f in self._frontiers
        ]
        return [max(weight / max(weights), HEURISTICS.least_strategy_share) for weight in weights]

    def _choose(self) -> Frontier | None:
        """Return the strategy that is furthest behind its share, of those that can run now."""
        busy = [frontier for frontier, _ in self._running.values()]
        turns = {
            (f.seconds + HEURISTICS.head_start * (1 + busy.count(f))) / share: f
            for f, share in zip(self._frontiers, self._shares(), strict=True)
            if (f.waiting or not f.started) and not (f in busy and self._has_one_thread(f))
        }
        return turns[min(turns)] if turns else None

    def _has_one_thread(self, frontier: Frontier) -> bool:
        return frontier.strategy.needs_processes and frontier not in self._in_processes

    def _uses_processes(self, frontier: Frontier, pools: WorkerPools, deadline: Deadline) -> bool:
        """Processes take seconds to start, so they are for a strategy that is due several cores."""
        if self._jobs > 1 and self._has_one_thread(frontier) and not pools.broken:
            shares = self._shares()
            due = self._jobs * shares[self._frontiers.index(frontier)] / sum(shares)
            lasts = min(frontier.seconds, deadline.left / 3) > HEURISTICS.process_turns.after
            if due > 1.5 and lasts and pools.has_processes():
                self._in_processes.add(frontier)
        return frontier in self._in_processes

    def _give_turn(self, frontier: Frontier, pools: WorkerPools, deadline: Deadline) -> None:
        """Let the strategy explore some branches, here and now or in a worker."""
        findings, strategy, began = self._findings, frontier.strategy, clock.now()
        known = np.where(findings.refuted, np.inf, findings.lower)
        in_processes = self._uses_processes(frontier, pools, deadline)
        turns: WorkerTurns = HEURISTICS.process_turns if in_processes else HEURISTICS.thread_turns
        shared = self._jobs > 1 and frontier.seconds > turns.after
        most = max(min(turns.branches, frontier.waiting // self._jobs), 1) if shared else 1
        lent = frontier.lend(most, known)
        if not frontier.started:
            self._take_back(frontier, lent, strategy.roots(known, deadline), clock.now() - began)
        elif not lent:
            self._take_back(frontier, lent, Progress([], np.inf, 0, []), 0.0)
        elif shared:
            seconds = max(turns.seconds, HEURISTICS.turn_share * frontier.seconds / self._jobs)
            pool = pools.processes if in_processes else pools.threads
            turn = pool.submit(_turn, strategy, lent, seconds, deadline.left)
            self._running[turn] = frontier, lent
        else:
            self._take_back(frontier, lent, *_turn(strategy, lent, 0.0, deadline.left))

    def _collect(self, pools: WorkerPools) -> None:
        """Wait for a worker's turn to end. If its process has died, its branches are open again."""
        for turn in wait(self._running, return_when=FIRST_COMPLETED).done:
            frontier, lent = self._running.pop(turn)
            if isinstance(turn.exception(), BrokenExecutor):
                pools.broken = True
                self._in_processes.clear()
                self._take_back(frontier, lent, Progress(lent, np.inf, 0, []), 0.0)
            else:
                self._take_back(frontier, lent, *turn.result())

    def _take_back(
        self, frontier: Frontier, lent: list[Branch], progress: Progress, seconds: float
    ) -> None:
        findings = self._findings
        frontier.take_back(lent, progress, seconds)
        findings.branches += progress.bounded
        self._seconds += seconds
        for candidate in progress.candidates:
            if not findings.settled:
                findings.replay(candidate)
        if frontier.finished:
            self._publish(frontier)
            self._measure(frontier)
            self._frontiers.remove(frontier)
        elif self._seconds > self._next_review:
            self._next_review = HEURISTICS.review_factor * self._seconds
            for each in self._frontiers:
                each.renew_forecast()
                self._publish(each)
            for each in self._frontiers if self._will_not_finish() else ():
                each.turn_to_largest()

    def _publish(self, frontier: Frontier) -> None:
        """Add a strategy's bounds to the findings. Its branches do not bound a refuted clause."""
        findings = self._findings
        findings.add(Bounds(np.where(findings.refuted, -np.inf, frontier.lower())))

    def _sample(self, deadline: Deadline) -> None:
        """Draw points in bursts that are long enough for large batches."""
        findings, allowed = self._findings, HEURISTICS.branch_sampling_share * self._seconds
        if self._attack is None or not (sampler := findings.sampler) or findings.refuted.any():
            return
        due = allowed / self._jobs - self._sampling
        if due > self._sampling / 4 and sampler.draws < HEURISTICS.max_draws:
            began = clock.now()
            findings.sample(Deadline(min(due, deadline.left)), HEURISTICS.max_draws - sampler.draws)
            self._sampling += clock.now() - began

    def _attack_weakest(self, frontier: Frontier, deadline: Deadline) -> None:
        findings, began = self._findings, clock.now()
        allowed = HEURISTICS.branch_attack_share * self._seconds / self._jobs
        if self._attack is None or self._attacking > allowed or findings.settled:
            return
        if (branch := frontier.top) is None:
            return
        clauses = np.flatnonzero((branch.lower <= 0) & findings.open)
        if len(clauses) and (start := frontier.strategy.attack_start(branch)) is not None:
            self._attack.from_point(*start, clauses, deadline)
        self._attacking += clock.now() - began
