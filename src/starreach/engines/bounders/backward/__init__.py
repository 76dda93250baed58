"""DeepPoly: separate lower and upper planes, substituted back towards the input."""

import numpy as np

from starreach.base.clock import Deadline
from starreach.engines.bounders import Bounds
from starreach.engines.bounders.backward.analysis import DeepPoly
from starreach.engines.bounders.zonotope.passes import generator_types
from starreach.engines.problem import Problem
from starreach.engines.settings import Settings
from starreach.graph.ops import Program
from starreach.sets.star import Star
from starreach.specs.box import Box
from starreach.specs.property import Property


def bound(problem: Problem, deadline: Deadline, enough: float = 0.0) -> Bounds:
    """Of very many clauses, those that the pass has taken above `enough` are left at that."""
    for dtype in generator_types(problem.program):
        analysis = DeepPoly(problem, dtype)
        if analysis.run(deadline) or deadline.passed:
            break
    return Bounds(analysis.bound(deadline, enough))


def refine(
    program: Program, source: Star, outer: Star, settings: Settings, deadline: Deadline
) -> Star:
    """The set `outer`, within DeepPoly's bounds on each output."""
    parts = source.parts.settled(settings.solver, deadline.share(0.5))
    sides = Property.between(*np.zeros((2, outer.size)))
    problem = Problem(program, Box(parts.lower, parts.upper), sides, settings)
    lower, upper = bound(problem, deadline, np.inf).lower.reshape(2, -1)
    return Star.from_parts(outer.parts.within(lower, -upper), outer.shape)
