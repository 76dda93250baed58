"""Input splitting: the branching strategy that bisects one parameter at a time.

It suits any model, on sets in which few parameters matter. This module holds the memory of the
compiled loop in `input_splitting_kernel`, and moves branches in and out of it. Wang, Pei,
Whitehouse, Yang and Jana split inputs by their influence in "Formal Security Analysis of Neural
Networks using Symbolic Intervals", USENIX Security 2018.
"""

from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Floats, Ints
from starreach.base.clock import Deadline
from starreach.engines.attack import Attack
from starreach.engines.branching import input_splitting_kernel as kernel
from starreach.engines.branching.input_splitting_kernel import (
    BranchStack,
    Checkpoint,
    InputSplitter,
)
from starreach.engines.branching.strategy import Branch, BranchingStrategy, Progress
from starreach.engines.domains.zonotope import ellipsoidal_reduction
from starreach.engines.domains.zonotope.clauses import Clauses
from starreach.engines.domains.zonotope.driver import run
from starreach.engines.domains.zonotope.passes import (
    ZonotopePass,
    generator_types,
    problem_sources,
)
from starreach.engines.domains.zonotope.state import DONE, FULL
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.problem import Problem
from starreach.ir.ops import Load
from starreach.jit.linking import address_of
from starreach.sets.box import Box

#: A call of the kernel lasts about this many seconds, or one split.
CALL_SECONDS = 0.003
#: The kernel's stack has this many rows. It returns to Python when they are full.
MAX_DEPTH = 128


class _StackEntry(NamedTuple):
    """A branch's rows of the kernel's `BranchStack`."""

    branch: Array
    sides: Array


class _Workspace:
    """The memory that one worker needs."""

    def __init__(self, problem: Problem, clauses: Clauses, positions: Ints, floor: float) -> None:
        program, k, count = problem.program, len(positions), problem.prop.clause_count
        table, self._centre = clauses.table, problem.box.centre
        sources = problem_sources(problem)
        sources["order"][positions] = 0  # A parameter that is split leaves any ball.
        reduces = problem.has_few_parameters and ellipsoidal_reduction.pays(clauses.packed)
        forward = self._forward = (
            ellipsoidal_reduction.EllipsoidalPass if reduces else ZonotopePass
        )(
            program,
            sources,
            dtype=generator_types(program)[0],
            arithmetic=problem.settings.arithmetic,
            packed=clauses.packed,
        )
        loaded_at = np.full(problem.box.lower.size, len(program.ops))
        for i, op in reversed(list(enumerate(program.ops))):
            if isinstance(op, Load):
                loaded_at[op.positions] = i
        # What no parameter reaches is run once, but no clause may go by unseen.
        self.failed = not forward.run(int(min(loaded_at[positions].min(), table.ready.min())))
        now = Checkpoint.of(forward.state, k, count)
        self._splitter = InputSplitter(
            run=address_of(run, forward.packed, forward.state, 0, False),
            cursor=np.zeros(1, kernel.CURSOR),
            stack=BranchStack(
                branches=np.zeros(MAX_DEPTH, kernel.BRANCH),
                sides=np.empty((MAX_DEPTH, k), kernel.SIDE),
                bounds=np.empty((MAX_DEPTH, count)),
            ),
            clauses=table,
            own_clauses=Clauses(program, problem.own_prop).table if problem.own_prop else table,
            closed=np.empty(count),
            candidate=np.empty(k),
            positions=positions,
            knees=np.broadcast_to(problem.knees, self._centre.shape)[positions],
            widths=problem.box.upper[positions] - problem.box.lower[positions],
            loaded_at=loaded_at[positions],
            columns=np.empty(k, np.int64),
            shares=np.zeros((len(program.ops), k)),
            rows=np.empty((2, len(forward.state.origins))),
            scores=np.empty(k),
            now=now,
            root=now.blank(),
            fork=now.blank(),
            floor=floor,
            generator_weight=float(HEURISTICS.generator_weight),
            score_power=float(HEURISTICS.score_power),
            blow_up_share=float(HEURISTICS.blow_up_share),
            blow_up_probes=float(HEURISTICS.blow_up_probes),
            useful_gain=float(HEURISTICS.useful_gain),
        )
        self._seconds_each = CALL_SECONDS
        if not self.failed:
            kernel.restore(forward.packed.ops, self._splitter.root, now)

    def _grow(self) -> None:
        """Follow the pass to its larger arena."""
        splitter, arena = self._splitter, self._forward.state.arena
        root, fork = (
            saved._replace(arena=np.concatenate([saved.arena, arena[len(saved.arena) :]]))
            for saved in (splitter.root, splitter.fork)
        )
        self._splitter = splitter._replace(
            now=splitter.now._replace(arena=arena), root=root, fork=fork
        )

    def explore(self, branches: list[Branch], seconds: float, deadline: Deadline) -> Progress:
        """Go depth first for about `seconds`, and through at least one split."""
        forward, began = self._forward, clock.now()
        cursor, stack, closed = (
            self._splitter.cursor[0],
            self._splitter.stack,
            self._splitter.closed,
        )
        for at, branch in enumerate(branches):
            (stack.branches[at], stack.sides[at]), stack.bounds[at] = branch.content, branch.lower
        closed[:], cursor["phase"], cursor["height"] = np.inf, kernel.IDLE, len(branches)
        cursor["count"], cursor["blown_up"], cursor["estimate"] = 0, 0, 0.0
        cursor["budget"] = max(seconds // self._seconds_each, 1)
        status = kernel.PAUSED
        while status != DONE and not deadline.passed:
            cursor["work"] = HEURISTICS.deadline_stride
            status = kernel.explore(forward.packed, forward.state, self._splitter)
            if status not in (DONE, kernel.PAUSED):
                forward.serve(status)
            if status == FULL:
                self._grow()
        count, candidate = int(cursor["count"]), self._centre.copy()
        self._seconds_each = max((clock.now() - began) / max(count, 1), 1e-6)
        candidate[self._splitter.positions] = self._splitter.candidate
        rows = zip(*(table[: cursor["height"]] for table in stack), strict=True)
        still = [
            Branch(
                bounds.copy(), _StackEntry(branch.copy(), sides.copy()), float(branch["skipped"])
            )
            for branch, sides, bounds in rows
        ]
        return Progress(still, closed.copy(), count, [candidate] if cursor["estimate"] < 0 else [])


class InputSplitting:
    """A `BoxSplitting` strategy that bisects parameters.

    Args:
        problem: The problem to split.
        positions: The parameters to bisect. The others keep their whole range.
        scale: An estimate of the true margin's size.
        prior: The strategy's first share of the time.
    """

    needs_processes = False

    def __init__(self, problem: Problem, positions: Ints, scale: float, prior: float = 1.0) -> None:
        self._problem, self._positions = problem, positions
        self._floor = float(HEURISTICS.contraction_floor * scale)
        self._clauses = Clauses(problem.program, problem.prop)
        self._idle: SimpleQueue[_Workspace] = SimpleQueue()
        self.prior = prior
        self.branch_bytes = 8 * (3 * len(positions) + problem.prop.clause_count) + 800

    def roots(self, lower: Floats, deadline: Deadline) -> Progress:
        box, sides = self._problem.box, np.zeros(len(self._positions), kernel.SIDE)
        sides["lower"], sides["upper"] = box.lower[self._positions], box.upper[self._positions]
        whole = _StackEntry(np.array((kernel.NONE, 0.0), kernel.BRANCH), sides)
        return self.split(Branch(lower, whole), deadline)

    def explore(self, stack: list[Branch], seconds: float, deadline: Deadline) -> Progress:
        return self._explore(stack, max(seconds, CALL_SECONDS), deadline)

    def split(self, branch: Branch, deadline: Deadline) -> Progress:
        return self._explore([branch], 0.0, deadline)

    def _explore(self, stack: list[Branch], seconds: float, deadline: Deadline) -> Progress:
        try:
            workspace = self._idle.get_nowait()
        except Empty:
            workspace = _Workspace(self._problem, self._clauses, self._positions, self._floor)
        if workspace.failed:  # It failed before any parameter, so no split can help.
            return Progress([], np.min([branch.lower for branch in stack], axis=0), 0, [])
        progress = workspace.explore(stack, seconds, deadline)
        self._idle.put(workspace)
        return progress

    def box_around(self, branch: Branch) -> Box:
        sides, whole = branch.content.sides, self._problem.box
        low, high = whole.lower.copy(), whole.upper.copy()
        low[self._positions], high[self._positions] = sides["lower"], sides["upper"]
        return Box(low, high)

    def attack_start(self, branch: Branch) -> tuple[Floats, Box]:
        box, corner = self.box_around(branch), np.zeros(len(self._problem.box.lower))
        corner[self._positions] = branch.content.sides["corner"]
        return box.centre + corner * (box.upper / 2 - box.lower / 2), box


def input_splitting_for(problem: Problem, attack: Attack, scale: float) -> list[BranchingStrategy]:
    """Return the strategy, on the parameters that move the margin most, if any can be split."""
    free, few = problem.free, HEURISTICS.few_parameters
    if problem.has_large_ball:
        free = free[free < problem.in_ball.start]
    if len(free) <= few:
        return [InputSplitting(problem, free, scale)] if len(free) else []
    effect = attack.sensitivities()[free]
    total = effect.sum()
    share = effect / total if 0 < total < np.inf else np.full(len(free), 1 / len(free))
    chosen = np.sort(np.argsort(-share, kind="stable")[: HEURISTICS.max_split_parameters])
    # 1 / Σ share² counts the parameters that matter.
    return [InputSplitting(problem, free[chosen], scale, min(few * float(share @ share), 1.0) ** 2)]
