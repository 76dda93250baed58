"""The abstract domain of `star-lp`: a star that keeps its constraints, with bounds from LPs.

This is NNV's approx-star (Tran et al., "Star-based reachability analysis of deep neural networks",
FM 2019), for every elementwise function. docs/star-methods.md describes it.
"""

from dataclasses import replace

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Floats
from starreach.base.clock import Deadline
from starreach.engines.domains import Bounds, deeppoly
from starreach.engines.domains.star_lp.margin import margins
from starreach.engines.domains.star_lp.walk import Trace, Walk
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.problem import Problem
from starreach.engines.settings import Settings
from starreach.ir.ops import Program, reads
from starreach.properties.linear import Property
from starreach.relaxations.polygon import XL, YL
from starreach.sets.box import Box
from starreach.sets.enclosure import Enclosure


def _deeppoly_ranges(walk: Walk, deadline: Deadline) -> tuple[Floats, Floats]:
    """Return the walk's range of each slot, narrowed by DeepPoly, which costs less than LPs."""
    program, (lower, upper, _) = walk.program, walk.ranges
    sides = Property.between(*np.zeros((2, program.outputs.size)))
    box = Box(walk.source.lower, walk.source.upper)
    analysis = deeppoly.analyse(Problem(program, box, sides, walk.settings), deadline)
    if not analysis.finished:
        return lower, upper
    values = analysis.forward.state.values
    lower, upper = np.fmax(lower, values["lower"]), np.fmin(upper, values["upper"])
    for i in walk.errors:
        bounds = analysis.forward.preactivations(i)
        for slots, side in zip(
            reads(program.ops[i]).reshape(-1, len(bounds)), (XL, YL), strict=False
        ):
            np.fmax.at(lower, slots, bounds[:, side])
            np.fmin.at(upper, slots, bounds[:, side + 1])
    ends = analysis.bound(deadline, np.inf).reshape(2, -1)
    np.fmax.at(lower, program.outputs.ravel(), ends[0])
    np.fmin.at(upper, program.outputs.ravel(), -ends[1])
    return lower, upper


def best_pass(walk: Walk, deadline: Deadline) -> Trace | None:
    """Make up to two passes and return the last, or None if there was no time for one.

    The first solves no LP, so it soon has an answer. It also tells how much time the second can
    spare for LPs on pre-activation bounds. Smooth functions start from DeepPoly's bounds.
    """
    if walk.overflowed:
        return None
    start = _deeppoly_ranges(walk, deadline.share(0.25)) if walk.is_smooth else None
    began = clock.now()
    if (first := walk.run(deadline, start=start)) is None:
        return None
    spare = HEURISTICS.lp_range_time * (deadline.left - 3 * (clock.now() - began))
    if not (walk.errors and first.output.predicate.groups and spare > 0):
        return first
    return walk.run(deadline, spare, (first.lower, first.upper)) or first


def walk_for(problem: Problem, deadline: Deadline) -> Walk:
    """Prepare passes over a problem's box of parameters."""
    source = Enclosure.box(problem.box.lower, problem.box.upper)
    return Walk(problem.program, source, problem.settings, deadline)


def bound(problem: Problem, deadline: Deadline) -> Bounds:
    """Bound each of the problem's clauses from below."""
    walk, lower = walk_for(problem, deadline), np.full(problem.prop.clause_count, -np.inf)
    if (trace := best_pass(walk, deadline)) is not None:
        lower = margins(trace.output, problem.prop, walk.solver, deadline, lower).bounds
        if lower.min() == np.inf:
            raise ArithmeticError("star-lp found no output for a box of inputs")
    return Bounds(lower)


def enclose(walk: Walk, deadline: Deadline) -> Trace:
    """Return the best pass, with its output's bounds from as many LPs as there is time for."""
    if (trace := best_pass(walk, deadline)) is None:
        trace = Trace(walk.output({}, walk.source.predicate), *walk.ranges[:2])
    return replace(trace, output=replace(trace.output.settled(walk.solver, deadline), tight=True))


def walk_from(program: Program, source: Enclosure, settings: Settings, deadline: Deadline) -> Walk:
    """Prepare passes over any star."""
    source = source.explicit().settled(settings.solver, deadline.share(0.25))
    return Walk(program, source, settings, deadline)
