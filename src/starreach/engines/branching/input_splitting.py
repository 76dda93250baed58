"""The tree that halves one parameter at a time. It suits any model, and sets of few parameters."""

from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Floats, Ints
from starreach.base.clock import Deadline
from starreach.engines.attack import Attack
from starreach.engines.branching import input_splitting_kernel as kernel
from starreach.engines.branching.checkpoints import Checkpoint, restore
from starreach.engines.branching.input_splitting_kernel import Halver, Stack
from starreach.engines.branching.strategy import Branch, Progress, Tree
from starreach.engines.domains.zonotope import ellipsoidal_reduction as gathering
from starreach.engines.domains.zonotope.clauses import Clauses
from starreach.engines.domains.zonotope.driver import run
from starreach.engines.domains.zonotope.passes import (
    STRIDE,
    Pass,
    generator_types,
    problem_sources,
)
from starreach.engines.domains.zonotope.state import DONE, FULL
from starreach.engines.problem import Problem
from starreach.ir.ops import Load
from starreach.jit.linking import address_of
from starreach.sets.box import Box

#: The most parameters that are halved, and the least share of the slope that they must have.
MAX_PARAMETERS, LEAST_SHARE = 64, 0.3
#: Up to this many are all halved, and a few percent of radius cost less than a slower pass.
FEW = 8
#: A call of the kernel lasts about this many seconds, or one split.
CALL = 0.003
MAX_DEPTH = 128
#: Parts of a box are dropped once their margin is above this share of the likely true one.
FLOOR = 1e-3


class _Rows(NamedTuple):
    """A branch's rows of the kernel's `Stack`."""

    branch: Array
    sides: Array


class _Machine:
    """The memory that one worker needs."""

    def __init__(self, problem: Problem, clauses: Clauses, positions: Ints, floor: float) -> None:
        program, k, count = problem.program, len(positions), problem.prop.clause_count
        self._table, self._centre = clauses.table, problem.box.centre
        sources = problem_sources(problem)
        sources["order"][positions] = 0  # what is halved leaves any ball
        gathers = len(problem.free) <= FEW and gathering.pays(clauses.packed)
        forward = self._forward = (gathering.EllipsoidalPass if gathers else Pass)(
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
        self.failed = not forward.run(int(min(loaded_at[positions].min(), self._table.ready.min())))
        now = Checkpoint.of(forward.state, k, count)
        self._halver = Halver(
            run=address_of(run, forward.packed, forward.state, 0, False),
            cursor=np.zeros(1, kernel.CURSOR),
            stack=Stack(
                branches=np.zeros(MAX_DEPTH, kernel.BRANCH),
                sides=np.empty((MAX_DEPTH, k), kernel.SIDE),
                bounds=np.empty((MAX_DEPTH, count)),
            ),
            closed=np.empty(count),
            suspect=np.empty(k),
            positions=positions,
            loaded_at=loaded_at[positions],
            columns=np.empty(k, np.int64),
            blame=np.zeros((len(program.ops), k)),
            rows=np.empty((2, len(forward.state.origins))),
            scores=np.empty(k),
            now=now,
            root=now.blank(),
            fork=now.blank(),
        )
        self._halver.cursor["floor"], self._seconds_each = floor, CALL
        if not self.failed:
            restore(forward.packed.ops, self._halver.root, now)

    def _grow(self) -> None:
        """Follow the pass to its larger arena."""
        halver, arena = self._halver, self._forward.state.arena
        root, fork = (
            saved._replace(arena=np.concatenate([saved.arena, arena[len(saved.arena) :]]))
            for saved in (halver.root, halver.fork)
        )
        self._halver = halver._replace(now=halver.now._replace(arena=arena), root=root, fork=fork)

    def explore(self, branches: list[Branch], seconds: float, deadline: Deadline) -> Progress:
        forward, began = self._forward, clock.now()
        cursor, stack, closed = self._halver.cursor[0], self._halver.stack, self._halver.closed
        for at, branch in enumerate(branches):
            (stack.branches[at], stack.sides[at]), stack.bounds[at] = branch.content, branch.lower
        closed[:], cursor["phase"], cursor["height"] = np.inf, kernel.IDLE, len(branches)
        cursor["count"], cursor["lost"], cursor["suspicion"] = 0, 0, 0.0
        cursor["budget"] = max(max(seconds, CALL) // self._seconds_each, 1)
        status = kernel.PAUSED
        while status != DONE and not deadline.passed:
            cursor["work"] = STRIDE
            status = kernel.explore(forward.packed, forward.state, self._table, self._halver)
            if status not in (DONE, kernel.PAUSED):
                forward.serve(status)
            if status == FULL:
                self._grow()
        count, suspect = int(cursor["count"]), self._centre.copy()
        self._seconds_each = max((clock.now() - began) / max(count, 1), 1e-6)
        suspect[self._halver.positions] = self._halver.suspect
        rows = zip(*(table[: cursor["height"]] for table in stack), strict=True)
        still = [
            Branch(bounds.copy(), _Rows(branch.copy(), sides.copy()), float(branch["skipped"]))
            for branch, sides, bounds in rows
        ]
        return Progress(still, closed.copy(), count, [suspect] if cursor["suspicion"] < 0 else [])


class InputSplitting:
    """Halves the parameters at `positions`. The others keep their whole range."""

    needs_processes = False

    def __init__(self, problem: Problem, positions: Ints, scale: float, prior: float = 1.0) -> None:
        self._problem, self._positions, self._floor = problem, positions, FLOOR * scale
        self._clauses = Clauses(problem.program, problem.prop)
        self._idle: SimpleQueue[_Machine] = SimpleQueue()
        self.prior = prior
        self.branch_bytes = 8 * (3 * len(positions) + problem.prop.clause_count) + 800

    def roots(self, lower: Floats, deadline: Deadline) -> Progress:
        box, sides = self._problem.box, np.zeros(len(self._positions), kernel.SIDE)
        sides["lower"], sides["upper"] = box.lower[self._positions], box.upper[self._positions]
        whole = _Rows(np.array((kernel.NONE, 0.0), kernel.BRANCH), sides)
        return self.explore([Branch(lower, whole)], 0.0, deadline)

    def explore(self, stack: list[Branch], seconds: float, deadline: Deadline) -> Progress:
        try:
            machine = self._idle.get_nowait()
        except Empty:
            machine = _Machine(self._problem, self._clauses, self._positions, self._floor)
        if machine.failed:  # before any parameter, so no split can help
            return Progress([], np.min([branch.lower for branch in stack], axis=0), 0, [])
        progress = machine.explore(stack, seconds, deadline)
        self._idle.put(machine)
        return progress

    def weak_spot(self, branch: Branch) -> tuple[Floats, Box]:
        sides, whole = branch.content.sides, self._problem.box
        low, high, corner = whole.lower.copy(), whole.upper.copy(), np.zeros(len(whole.lower))
        for row, name in ((low, "lower"), (high, "upper"), (corner, "corner")):
            row[self._positions] = sides[name]
        return low / 2 + high / 2 + corner * (high / 2 - low / 2), Box(low, high)


def halving_trees(problem: Problem, attack: Attack, scale: float) -> list[Tree]:
    """The tree, unless so many parameters share the margin's slope that halving some is no use."""
    free = problem.free
    if problem.has_large_ball:
        free = free[free < problem.in_ball.start]
    if len(free) <= FEW:
        return [InputSplitting(problem, free, scale)] if len(free) else []
    pull = attack.pulls()[free]
    share = pull / pull.sum() if 0 < pull.sum() < np.inf else np.full(len(free), 1 / len(free))
    chosen = np.sort(np.argsort(-share, kind="stable")[:MAX_PARAMETERS])
    if share[chosen].sum() < LEAST_SHARE:
        return []
    # 1 / Σ share² counts the parameters that matter.
    return [InputSplitting(problem, free[chosen], scale, min(8 * float(share @ share), 1.0) ** 2)]
