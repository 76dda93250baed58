"""The strategy of hyperplane splitting. A branch is a box of parameters and a list of cuts.

Where one band of a front end causes much of the error, it splits that band's energy instead. Where
there is no state to cut, it bisects an input.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.clock import Deadline
from starreach.engines.branching.hyperplanes.choice import SplitChoice, choose_split, in_live_values
from starreach.engines.branching.hyperplanes.passes import CutPass
from starreach.engines.branching.hyperplanes.slabs import EmptyBranch, StateCut, ranges
from starreach.engines.branching.strategy import Branch, Progress
from starreach.engines.domains.zonotope.clauses import Clauses
from starreach.engines.domains.zonotope.passes import ZonotopePass, generator_types, problem_sources
from starreach.engines.domains.zonotope.state import FRESH
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.problem import Problem
from starreach.sets.box import Box


class _CutBox(NamedTuple):
    """The parameters in `box` that meet the cuts."""

    box: Box
    cuts: tuple[StateCut, ...] = ()
    split: SplitChoice = SplitChoice()
    #: For each parameter, −1, 0 or 1: the corner that the bounds point to.
    corner: Array | None = None

    @property
    def last_cut(self) -> int:
        return max((cut.op for cut in self.cuts), default=0)


class HyperplaneSplitting:
    """A `BranchingStrategy` for recurrent networks under many parameters."""

    prior = 1.0

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._clauses = Clauses(problem.program, problem.prop, early=False)
        packed = self._clauses.packed
        self.needs_processes = bool(packed.work[-1] < HEURISTICS.light_operation * len(packed.ops))
        self.branch_bytes = 17 * problem.box.lower.size + 8 * problem.prop.clause_count + 30_000

    def _pass(self, part: _CutBox, deadline: Deadline) -> CutPass:
        program = self._problem.program
        forward = ZonotopePass(
            program,
            problem_sources(self._problem, part.box),
            dtype=generator_types(program)[0],
            arithmetic=self._problem.settings.arithmetic,
            keep_preactivations=True,
            clauses=self._clauses,
        )
        return CutPass(forward, part.cuts, deadline)

    def _bounded(self, part: _CutBox, known: Floats, walk: CutPass) -> Branch:
        """Finish a part's pass, and choose its split if it stays open. It inherits `known`."""
        try:
            lower = walk.finish(self._problem.prop, known).copy()
        except EmptyBranch:
            return Branch(np.full(len(known), np.inf), part)
        if lower.min() > 0:
            return Branch(lower, part)
        split = choose_split(walk, part.box.upper - part.box.lower, part.last_cut)
        done, total = walk.forward.op, len(walk.forward.packed.ops)
        return Branch(lower, part._replace(split=split, corner=_corner(walk)), 1 - done / total)

    def _halves(self, branch: Branch, deadline: Deadline) -> Iterator[Branch]:
        """Split a branch as was chosen, and bound each half. An empty branch has none."""
        part: _CutBox = branch.content
        position, op, direction, at, bands = part.split
        if bands:
            for band in bands:
                half = part._replace(cuts=(*part.cuts, band))
                yield self._bounded(half, branch.lower, self._pass(half, deadline))
            return
        if direction is not None:
            walk = self._pass(part, deadline)
            try:
                if walk.advance(op, persist=True):
                    slots, weight, rows = in_live_values(walk, direction)
                    # This pass has not met the later cuts yet. The parent's had.
                    slabs, at = (None, at) if part.last_cut > op else (walk.slabs, 0.0)
                    ((low, high),) = ranges(slabs, walk.forward, slots, weight[None], rows).tolist()
                    middle = (low + high) / 2 + at * (high - low) / 2
                    if np.isfinite(middle):
                        for limits in ((-np.inf, middle), (middle, np.inf)):
                            cut = StateCut(op, slots, weight, *limits)
                            half = part._replace(cuts=(*part.cuts, cut))
                            yield self._bounded(half, branch.lower, walk.fork(cut))
                        return
            except EmptyBranch:
                return
        for side in range(2):
            sides = np.array([part.box.lower, part.box.upper])
            sides[side, position] = part.box.centre[position]
            half = part._replace(box=Box(*sides))
            yield self._bounded(half, branch.lower, self._pass(half, deadline))

    def _sorted_out(self, branches: list[Branch], count: int) -> Progress:
        """Close each branch that is proved, or that is a single point."""
        still, closed = [], np.full(self._problem.prop.clause_count, np.inf)
        for branch in branches:
            box = branch.content.box
            has_width = ((box.lower < box.centre) & (box.centre < box.upper)).any()
            if branch.lower.min() <= 0 and has_width:
                still.append(branch)
            else:
                closed = np.minimum(closed, branch.lower)
        return Progress(still, closed, count, [])

    def roots(self, lower: Floats, deadline: Deadline) -> Progress:
        whole = _CutBox(self._problem.box)
        return self._sorted_out([self._bounded(whole, lower, self._pass(whole, deadline))], 1)

    def explore(self, stack: list[Branch], seconds: float, deadline: Deadline) -> Progress:
        pause, count = Deadline(min(seconds, deadline.left)), 0
        closed = np.full(self._problem.prop.clause_count, np.inf)
        while stack and not (count and pause.passed):
            split = self._sorted_out(list(self._halves(stack[-1], deadline)), 2)
            closed, count = np.minimum(closed, split.closed), count + split.bounded
            # The weakest branch is always next, as a pass costs too much to spend on any other.
            stack = sorted([*stack[:-1], *split.open], key=lambda b: (b.skipped, -b.lower.min()))
        return Progress(stack, closed, count, [])

    def attack_start(self, branch: Branch) -> tuple[Floats, Box]:
        box, _, _, corner = branch.content
        side = 0.0 if corner is None else corner
        return box.centre + side * (box.upper / 2 - box.lower / 2), box


@np.errstate(all="ignore")
def _corner(walk: CutPass) -> Array | None:
    """Return the corner that lowers the weakest atom, if the pass ended, and enters the slabs."""
    if walk.target is None:
        return None
    rows, slabs = walk.target
    direction = np.zeros(rows.shape[1])
    if walk.forward.op == len(walk.forward.packed.ops):
        direction -= rows[0] / np.abs(rows[0]).sum()
    if slabs is not None:
        direction[: slabs.normals.shape[1]] += (
            np.clip(slabs.limits, -1, 1).sum(axis=1) @ slabs.normals
        )
    origins = walk.forward.state.origins[: len(direction)]
    corner = np.zeros(len(walk.forward.state.sources), np.int8)
    corner[origins[origins > FRESH]] = np.sign(np.nan_to_num(direction[origins > FRESH]))
    return corner
