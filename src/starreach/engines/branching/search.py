"""Best-first branch and bound. The weakest branch is split next, so the bound only rises."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Floats
from starreach.base.clock import Deadline
from starreach.engines.attack import Attack
from starreach.engines.bounders.zonotope.passes import Pass, generator_types
from starreach.engines.bounders.zonotope.state import FRESH
from starreach.engines.branching.choice import Plan, in_live_values, plan
from starreach.engines.branching.cuts import Cut, Empty, ranges
from starreach.engines.branching.walk import Walk
from starreach.engines.query import Outcome, Query
from starreach.graph.ops import Program
from starreach.specs.box import Box

#: The share of the time that goes to attacks inside open branches.
ATTACK_SHARE = 0.1
ATTACK_STEPS = 15


@dataclass(frozen=True, order=True)
class Branch:
    """The inputs in `box` that meet the cuts. Among equal margins, the most recent goes first."""

    margin: float
    age: int
    atoms: Floats = field(compare=False)
    box: Box = field(compare=False)
    cuts: tuple[Cut, ...] = field(compare=False, default=())
    plan: Plan = field(compare=False, default=Plan())
    #: For each input, −1, 0 or 1: the corner that the bounds point to.
    corner: Array | None = field(compare=False, default=None)

    @property
    def last_cut(self) -> int:
        return max((cut.op for cut in self.cuts), default=0)


class Search:
    def __init__(self, query: Query, program: Program, arithmetic: str, deadline: Deadline) -> None:
        self._query, self._program = query, program
        self._arithmetic, self._deadline = arithmetic, deadline
        self.passes = 0

    def _walk(self, branch: Branch) -> Walk:
        dtype = generator_types(self._program)[0]
        forward = Pass(
            self._program, branch.box, dtype=dtype, arithmetic=self._arithmetic, keep_regions=True
        )
        return Walk(forward, branch.cuts, self._deadline)

    def _bounded(self, branch: Branch, walk: Walk) -> Branch:
        """The branch with what its own pass proves, besides what it inherits."""
        prop = self._query.prop
        self.passes += 1
        try:
            atoms = np.maximum(branch.atoms, walk.finish(prop))
        except Empty:
            return replace(branch, margin=np.inf)
        branch = replace(branch, margin=float(prop.clause_margins(atoms).min()), atoms=atoms)
        if branch.margin > 0:
            return branch
        widths = (branch.box.upper - branch.box.lower).ravel()
        split = plan(walk, widths, branch.last_cut)
        return replace(branch, age=-self.passes, plan=split, corner=_corner(walk))

    def _halves(self, branch: Branch) -> Iterator[Branch]:
        position, op, direction, at = branch.plan
        if direction is not None:
            walk = self._walk(branch)
            try:
                if walk.advance(op, persist=True):
                    slots, weight, rows = in_live_values(walk, direction)
                    # This pass has not met the later cuts yet. The parent's had.
                    slabs, at = (None, at) if branch.last_cut > op else (walk.slabs, 0.0)
                    ((low, high),) = ranges(slabs, walk.forward, slots, weight[None], rows).tolist()
                    middle = (low + high) / 2 + at * (high - low) / 2
                    if np.isfinite(middle):
                        for limits in ((-np.inf, middle), (middle, np.inf)):
                            cut = Cut(op, slots, weight, *limits)
                            half = replace(branch, cuts=(*branch.cuts, cut))
                            yield self._bounded(half, walk.fork(cut))
                        return
            except Empty:
                return
        box = branch.box
        for side in range(2):
            sides = np.array([box.lower, box.upper])
            sides.reshape(2, -1)[side, position] = box.centre.flat[position]
            half = replace(branch, box=Box(*sides))
            yield self._bounded(half, self._walk(half))

    def _attack(self, attack: Attack, branch: Branch) -> Array | None:
        box, margins = branch.box, self._query.prop.clause_margins(branch.atoms)
        side = np.zeros(1) if branch.corner is None else branch.corner
        start = box.centre.ravel() + side * (box.upper / 2 - box.lower / 2).ravel()
        return attack.from_point(
            start, np.flatnonzero(margins <= 0), ATTACK_STEPS, self._deadline, box
        )

    def run(self, atoms: Floats, attack: Attack) -> Outcome:
        """Goes on from these lower bounds on the atoms until the query is decided or time is up."""
        root = Branch(-np.inf, 0, atoms, self._query.box)
        heap = [self._bounded(root, self._walk(root))]
        proved, start, attacking, found = np.inf, clock.now(), 0.0, None
        while heap and heap[0].margin <= 0 and not self._deadline.passed:
            if attacking <= ATTACK_SHARE * ((before := clock.now()) - start):
                if (found := self._attack(attack, heap[0])) is not None:
                    break
                attacking += clock.now() - before
            box = heap[0].box
            if not ((box.lower < box.centre) & (box.centre < box.upper)).any():
                break  # a single point, whose margin is within rounding of 0
            for half in self._halves(heapq.heappop(heap)):
                if half.margin > 0:
                    proved = min(proved, half.margin)
                else:
                    heapq.heappush(heap, half)
        margin = heap[0].margin if heap else proved
        if margin == np.inf:
            raise ArithmeticError("branch and bound found no input in the box")
        stage = "branch-and-bound" if found is None else "attack"
        return Outcome(min(margin, proved), stage, found, margin <= 0 and self._deadline.passed)


@np.errstate(all="ignore")
def _corner(walk: Walk) -> Array | None:
    """Down the worst atom's generators, if the pass got that far, and into the branch's slabs."""
    if walk.trouble is None:
        return None
    rows, slabs = walk.trouble
    pull = np.zeros(rows.shape[1])
    if walk.forward.op == len(walk.forward.packed.ops):
        pull -= rows[0] / np.abs(rows[0]).sum()
    if slabs is not None:
        pull[: slabs.normals.shape[1]] += np.clip(slabs.limits, -1, 1).sum(axis=1) @ slabs.normals
    origins, corner = (
        walk.forward.state.origins[: len(pull)],
        np.zeros(len(walk.forward.state.sources), np.int8),
    )
    corner[origins[origins > FRESH]] = np.sign(np.nan_to_num(pull[origins > FRESH]))
    return corner
