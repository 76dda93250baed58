"""Branching on neurons. A branch is a list of cuts, and is bounded by a `star-lp` pass."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Floats
from starreach.base.clock import Deadline
from starreach.engines.branching.strategy import Branch, Progress
from starreach.engines.domains.star_lp.margin import Point, margins
from starreach.engines.domains.star_lp.walk import Cut, Site, Trace, Walk, is_piecewise, parameters
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.problem import Problem
from starreach.engines.settings import Settings
from starreach.ir.nodes import Binary, Unary
from starreach.relaxations.functions import apply, apply2
from starreach.sets.forms import Forms, positions
from starreach.sets.nonlinear import gaps
from starreach.solvers.matrices import row_sizes

#: Time for a branch's range LPs, relative to the rest of its pass.
LP_EFFORT = 1.0
#: The sites of one pass may hold this many generators; later operations are then not split.
MAX_SITE_ENTRIES = 8_000_000


class _Region(NamedTuple):
    cuts: tuple[Cut, ...]
    ranges: tuple[Floats, Floats]


class Splitter:
    """Passes under cuts, and the choice of the next cut."""

    def __init__(self, walk: Walk, settings: Settings) -> None:
        self.walk, self._pass_seconds = walk, 0.0
        self.split_ops: set[int] = set()
        width, held = len(walk.source.forms.variables), 0
        for i, errors in walk.errors.items():
            op = self._op(i)
            width += errors
            if (settings.split_gates or is_piecewise(op)) and (
                held < MAX_SITE_ENTRIES or is_piecewise(op)
            ):
                self.split_ops.add(i)
                held += 3 * op.size * width

    def _op(self, i: int) -> Unary | Binary:
        op = self.walk.program.ops[i]
        assert isinstance(op, Unary | Binary)
        return op

    def run(
        self, cuts: tuple[Cut, ...], ranges: tuple[Floats, Floats], deadline: Deadline
    ) -> Trace | None:
        began, effort = clock.now(), LP_EFFORT * self._pass_seconds
        trace = self.walk.run(deadline, effort, ranges, cuts, self.split_ops)
        self._pass_seconds = self._pass_seconds or clock.now() - began
        return trace

    @np.errstate(all="ignore")
    def _scores(self, site: Site, target: Forms, point: Point | None) -> Floats:
        """Each unit's share of the target's width, raised where the LP's point is off its graph."""
        op, z = self._op(site.op), site.result.forms
        inherited = np.concatenate([x.forms.variables for x in site.operands])
        own = np.flatnonzero(positions(z.variables, inherited) < 0)
        weights = np.append(row_sizes(target.generators.T), 0.0)
        errors = abs(z.generators[:, own])
        radius = row_sizes(errors)
        share = errors @ weights[positions(z.variables[own], target.variables)] / radius
        if point is not None:
            xs = [point.of(x.forms) for x in site.operands]
            if isinstance(op, Unary):
                true = apply(op.function, xs[0], op.p, op.q)
            else:
                true = apply2(op.function, *xs)
            share *= 0.05 + np.abs(point.of(z) - true) / radius
        # A unit that the target does not feel may still loosen the constraints.
        return np.asarray(np.nan_to_num(share) + 1e-9 * radius + 1e-300)

    def choose(self, trace: Trace, target: Forms, point: Point | None = None) -> list[Cut]:
        """The two sides of the best cut, or none if nothing is left to split."""
        best, choice = 0.0, None
        for site in trace.sites:
            op = self._op(site.op)
            if site.piecewise is not None:
                bent, at = site.piecewise.depths()
                operand = np.zeros(op.size, np.int64)
            else:
                bent = gaps(op.function, site.operands, *parameters(op))
                lower, upper = np.transpose([(x.lower, x.upper) for x in site.operands], (1, 0, 2))
                operand = (upper - lower).argmax(axis=0)
                at = np.choose(operand, lower / 2 + upper / 2)
            if (splittable := (bent > 0) & np.isfinite(at)).any():
                scores = np.where(splittable, self._scores(site, target, point), 0.0)
                if scores[unit := int(scores.argmax())] > best:
                    best, choice = (
                        scores[unit],
                        (site.op, int(operand[unit]), unit, float(at[unit])),
                    )
        return [] if choice is None else [Cut(*choice, sign) for sign in (1.0, -1.0)]


class LpReluSplitting:
    """Complete on piecewise-linear programs: where no unit is left to split, the LP is exact."""

    needs_processes = True

    def __init__(self, walk: Walk, problem: Problem) -> None:
        settings, self.prior = problem.settings, HEURISTICS.lp_prior
        self._splitter, self._prop = Splitter(walk, settings), problem.prop
        self.branch_bytes = 2 * walk.ranges.lower.nbytes + 1000
        # A tree with n leaves has a depth of log₂ n, which workers can check without talking.
        self._depth = np.inf if settings.max_stars is None else settings.max_stars.bit_length() - 1

    def roots(self, lower: Floats, deadline: Deadline) -> Progress:
        whole = _Region((), self._splitter.walk.ranges[:2])
        return Progress([Branch(lower.copy(), whole)], np.inf, 0, [])

    def attack_start(self, branch: Branch) -> None:
        """The LP's own points are tried in place of an attack."""

    def explore(self, stack: list[Branch], seconds: float, deadline: Deadline) -> Progress:
        walk, pause = self._splitter.walk, Deadline(seconds)
        closed, count, candidates = np.full(self._prop.clause_count, np.inf), 0, []
        while stack:
            cuts, ranges = stack[-1].content
            if (trace := self._splitter.run(cuts, ranges, deadline)) is None:
                break
            branch, count = stack.pop(), count + 1
            bounds, atoms, point = margins(
                trace.output, self._prop, walk.solver, deadline, branch.lower, enough=0.0
            )
            cuts, sides = branch.content.cuts, []
            if bounds.min() <= 0:
                candidates += [] if point is None else [point.of(walk.source.forms)]
                if len(cuts) < self._depth:
                    sides = self._splitter.choose(trace, atoms, point)
            if not sides:
                closed = np.minimum(closed, bounds)
            ranges = trace.lower, trace.upper
            stack += [Branch(bounds.copy(), _Region((*cuts, side), ranges)) for side in sides]
            if pause.passed:
                break
        return Progress(stack, closed, count, candidates)
