"""Divides a set into parts on which the goal is proved to hold, proved to fail, or open.

This is a branching strategy for the one driver, behind `probability` and `plot_parts`. It keeps a
single tree of boxes, and splits the largest. The model's value at a box's centre says which of the
two is worth trying to prove there, and a box-splitting strategy for that property does the split.
All that the split removes from the box is then decided, whether by a bound or by contraction.
"""

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.clock import Deadline
from starreach.engines.branching.driver import BranchAndBound
from starreach.engines.branching.selection import box_splitting
from starreach.engines.branching.strategy import BoxSplitting, Branch, Progress
from starreach.engines.domains import zonotope
from starreach.engines.findings import Findings
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.problem import Problem
from starreach.ir.concrete import Evaluator
from starreach.perturbations.distribution import Mass
from starreach.properties.linear import Property
from starreach.sets.box import Box

PROVED, REFUTED, OPEN = "proved", "refuted", "open"
#: The target of a split is this, or the number of a way to fail.
HOLDS = -1


class _OpenBox(NamedTuple):
    """A branch of the strategy for `target`, with its size."""

    target: int
    branch: Branch
    mass: Mass


class Partition:
    """A `BranchingStrategy` that decides a query part by part.

    Args:
        findings: The query, of which nothing has been proved yet. Input constraints are ignored.
        failures: The ways in which the goal is sure to fail, as `Goal.failures` gives them.
        positions: The parameters to split.
        mass: Bounds the size of a box, where the whole has 1.
        smallest: A box of this size or less is left open.
        record: Is given the verdict of each part that is done with, as a box less some boxes.

    Attributes:
        proved: A lower bound on the size of the part where the goal holds.
        refuted: A lower bound on the size of the part where it fails.
    """

    needs_processes, prior = False, 1.0

    def __init__(
        self,
        findings: Findings,
        failures: Property,
        positions: Ints,
        mass: Callable[[Box], Mass],
        smallest: float = 0.0,
        record: Callable[[str, Box, list[Box]], None] = lambda *_: None,
    ) -> None:
        self._findings, self._problem, self._positions = findings, findings.unguarded, positions
        width = self._problem.program.outputs.size
        self._failures = failures.at_outputs(np.arange(failures.weight.shape[1]), width)
        self._mass, self._smallest, self._record = mass, smallest, record
        self._evaluator, self._lock = Evaluator(findings.concrete_program(), 1), threading.Lock()
        self._strategy = lru_cache(HEURISTICS.partition_strategies)(self._new_strategy)
        self._waiting: dict[int, _OpenBox] = {}
        self._verdicts: set[str] = set()
        self._is_started = False
        self.proved = self.refuted = 0.0
        self.branch_bytes = 24 * len(positions) + 16 * len(findings.lower) + 1500

    def run(self, deadline: Deadline, is_enough: Callable[[], bool] = lambda: False) -> None:
        """Split until nothing is open, the time is up or `is_enough`."""
        jobs = self._problem.settings.jobs
        BranchAndBound(self._findings, [self], None, jobs=jobs).run(deadline, is_enough)

    def bracket(self) -> Mass:
        """Bound the size of the part where the goal fails. It is exact if that is all or none."""
        if not self._waiting and self._verdicts in ({PROVED}, {REFUTED}):
            return Mass(*[float(REFUTED in self._verdicts)] * 2)
        return Mass(self.refuted, min(math.nextafter(1 - self.proved, 2), 1.0))

    def open_boxes(self) -> Iterator[Box]:
        """Yield the parts that are still waiting for a split."""
        if not self._is_started:
            yield self._problem.box
        yield from (self._box(each.target, each.branch) for each in self._waiting.values())

    def _problem_for(self, target: int) -> Problem:
        if target == HOLDS:
            return self._problem
        atoms = self._failures.only(np.arange(self._failures.clause_count) == target)
        return replace(self._problem, prop=replace(atoms, clause=np.arange(len(atoms.bias))))

    def _new_strategy(self, target: int) -> tuple[BoxSplitting, int]:
        problem = self._problem_for(target)
        strategy = box_splitting(
            self._findings, problem, self._positions, HEURISTICS.partition_scale
        )
        return strategy, problem.prop.clause_count

    def _box(self, target: int, branch: Branch) -> Box:
        box = self._strategy(target)[0].box_around(branch)
        assert box is not None
        return box

    @np.errstate(all="ignore")
    def _target(self, box: Box) -> int:
        """Choose what has the best margin at the centre: the goal, or one way to fail."""
        with self._lock:
            y = self._evaluator.outputs(box.centre[:, None])[:, 0].copy()
        margins = -self._failures.clause_margins(-(self._failures.weight @ y + self._failures.bias))
        return int(margins.argmax()) if margins.max() > self._problem.prop.margin(y) else HOLDS

    def roots(self, lower: Floats, deadline: Deadline) -> Progress:
        box, self._is_started = self._problem.box, True
        target = self._target(box)
        if len(self._positions):
            strategy, clauses = self._strategy(target)
            progress = strategy.roots(np.full(clauses, -np.inf), deadline)
        else:
            progress = Progress(
                [], zonotope.bound(self._problem_for(target), deadline).lower, 1, []
            )
        return self._progress(self._take(target, box, self._mass(box), progress), progress.bounded)

    def explore(self, stack: list[Branch], seconds: float, deadline: Deadline) -> Progress:
        waiting: list[_OpenBox] = [branch.content for branch in stack]
        pause, bounded = Deadline(seconds), 0
        while waiting:
            waiting.sort(key=lambda each: each.mass.high)
            former, branch, mass = largest = waiting.pop()
            box = self._box(former, branch)
            strategy, clauses = self._strategy(target := self._target(box))
            if target != former:
                branch = Branch(np.full(clauses, -np.inf), branch.content)
            progress = strategy.split(branch, deadline)
            waiting += self._take(target, box, mass, progress)
            del self._waiting[id(largest)]
            bounded += progress.bounded
            if pause.passed or deadline.passed:
                break
        return self._progress(waiting, bounded)

    def _take(self, target: int, box: Box, mass: Mass, progress: Progress) -> list[_OpenBox]:
        """Account for what a split has removed from a box, and return what is left to split."""
        rest = [self._box(target, branch) for branch in progress.open]
        left = [
            _OpenBox(target, *pair)
            for pair in zip(progress.open, map(self._mass, rest), strict=True)
        ]
        verdict = OPEN if np.min(progress.closed) <= 0 else PROVED if target == HOLDS else REFUTED
        removed = math.nextafter(math.fsum([mass.low, *(-each.mass.high for each in left)]), -1)
        with self._lock:
            if verdict == PROVED and removed > 0:
                self.proved = math.nextafter(self.proved + removed, 0)
            if verdict == REFUTED and removed > 0:
                self.refuted = math.nextafter(self.refuted + removed, 0)
            if verdict == OPEN or np.min(progress.closed) < np.inf:  # Something has been removed.
                self._verdicts.add(verdict)
                self._record(verdict, box, rest)
            for each, part in zip(left, rest, strict=True):
                if each.mass.high > self._smallest:
                    self._waiting[id(each)] = each
                else:
                    self._verdicts.add(OPEN)
                    self._record(OPEN, part, [])
        return [each for each in left if each.mass.high > self._smallest]

    def _progress(self, waiting: list[_OpenBox], bounded: int) -> Progress:
        """Hand branches to the driver. They carry no bound, as the query as a whole has none."""
        none = np.full(len(self._findings.lower), -np.inf)
        branches = [Branch(none.copy(), each, rank=-each.mass.high) for each in waiting]
        return Progress(branches, -np.inf, bounded, [])

    def attack_start(self, branch: Branch) -> None:
        """No counterexample is sought."""
