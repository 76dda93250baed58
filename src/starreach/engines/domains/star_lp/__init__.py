"""The abstract domain of `star-lp`: a star that keeps its constraints, with bounds from LPs.

This is NNV's approx-star (Tran et al., "Star-based reachability analysis of deep neural networks",
FM 2019), for every elementwise function. docs/stars.md describes it.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from starreach.base import clock
from starreach.base.clock import Deadline
from starreach.engines.domains import Bounds
from starreach.engines.domains.star_lp.margin import margins
from starreach.engines.domains.star_lp.walk import Trace, Walk
from starreach.engines.problem import Problem
from starreach.engines.settings import Settings
from starreach.ir.ops import Program
from starreach.sets.enclosure import Enclosure


def passes(walk: Walk, deadline: Deadline) -> Iterator[tuple[Trace, Deadline]]:
    """Yield up to two passes, each with the time that its output's LPs may take.

    The first solves no LP for ranges, so it soon has an answer. It also tells how much time the
    second, which does, can spare for them.
    """
    began = clock.now()
    if walk.overflowed or (trace := walk.run(deadline)) is None:
        return
    cost, ranges = clock.now() - began, (trace.lower, trace.upper)
    again = bool(walk.errors and trace.output.predicate.groups) and deadline.left > 3 * cost
    yield trace, deadline.share(0.25 if again else 1.0)
    del trace
    spare = 0.6 * (deadline.left - 1.5 * cost)
    if again and spare > 0 and (trace := walk.run(deadline, spare, ranges)) is not None:
        yield trace, deadline


def walk_for(problem: Problem, deadline: Deadline) -> Walk:
    """Prepare passes over a problem's box of parameters."""
    source = Enclosure.box(problem.box.lower, problem.box.upper)
    return Walk(problem.program, source, problem.settings, deadline)


def bound(problem: Problem, deadline: Deadline) -> Bounds:
    """Bound each of the problem's clauses from below."""
    walk, lower = walk_for(problem, deadline), np.full(problem.prop.clause_count, -np.inf)
    for trace, share in passes(walk, deadline):
        lower = margins(trace.output, problem.prop, walk.solver, share, lower).bounds
        if lower.min() == np.inf:
            raise ArithmeticError("star-lp found no output for a box of inputs")
    return Bounds(lower)


def enclose(walk: Walk, deadline: Deadline) -> Trace:
    """Return the best pass, with its output's bounds from as many LPs as there is time for."""
    best = Trace(walk.output({}, walk.source.predicate), *walk.ranges[:2])
    for trace, share in passes(walk, deadline):
        output = trace.output.within(best.output.lower, best.output.upper)
        best = replace(trace, output=output.settled(walk.solver, share))
    return replace(best, output=replace(best.output, tight=True))


def walk_from(program: Program, source: Enclosure, settings: Settings, deadline: Deadline) -> Walk:
    """Prepare passes over any star."""
    source = source.explicit().settled(settings.solver, deadline.share(0.25))
    return Walk(program, source, settings, deadline)
