"""`star-lp`: the star with its constraints kept, and ranges from LPs (docs/stars.md)."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Floats
from starreach.base.clock import Deadline
from starreach.engines.bounders.lp.margin import margins
from starreach.engines.bounders.lp.walk import Trace, Walk
from starreach.engines.one_pass import program_for
from starreach.engines.query import Outcome, Query
from starreach.engines.settings import Settings
from starreach.graph.ops import Program
from starreach.sets.enclosure import Enclosure
from starreach.sets.star import Star
from starreach.specs.property import Property


def passes(walk: Walk, deadline: Deadline) -> Iterator[tuple[Trace, Deadline]]:
    """Up to two passes, each with the time that its output's LPs may take.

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


def walk_for(query: Query, settings: Settings, deadline: Deadline) -> Walk:
    source = Enclosure.box(query.box.lower.ravel(), query.box.upper.ravel())
    return Walk(program_for(query.graph, query.logits, settings), source, settings, deadline)


def clause_bounds(
    walk: Walk, prop: Property, deadline: Deadline
) -> tuple[Floats, tuple[Floats, Floats]]:
    """A lower bound on each clause, and the best ranges found."""
    bounds, ranges = np.full(prop.clause[-1] + 1, -np.inf), walk.ranges[:2]
    for trace, share in passes(walk, deadline):
        found = margins(trace.output, prop, walk.solver, share, bounds).bounds
        if found.min() == np.inf:
            raise ArithmeticError("star-lp found no output for a box of inputs")
        bounds, ranges = found, (trace.lower, trace.upper)
    return bounds, ranges


def decide(query: Query, settings: Settings, deadline: Deadline) -> Outcome:
    margin = -np.inf
    if not deadline.passed:
        walk = walk_for(query, settings, deadline)
        margin = float(clause_bounds(walk, query.prop, deadline)[0].min())
    return Outcome(margin, "star-lp", timed_out=margin <= 0 and deadline.passed)


def enclose(walk: Walk, deadline: Deadline) -> Trace:
    """The best pass, with its output's bounds from as many LPs as there is time for."""
    best = Trace(walk.output({}, walk.source.predicate), *walk.ranges[:2])
    for trace, share in passes(walk, deadline):
        output = trace.output.within(best.output.lower, best.output.upper)
        best = replace(trace, output=output.settled(walk.solver, share))
    return replace(best, output=replace(best.output, tight=True))


def walk_from(program: Program, star: Star, settings: Settings, deadline: Deadline) -> Walk:
    source = star.parts.explicit().settled(settings.solver, deadline.share(0.25))
    return Walk(program, source, settings, deadline)


def reach(program: Program, star: Star, settings: Settings, deadline: Deadline) -> Star:
    walk = walk_from(program, star, settings, deadline)
    return Star.from_parts(enclose(walk, deadline).output, program.outputs.shape)
