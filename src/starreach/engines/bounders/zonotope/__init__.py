"""`star` and `interval`: one pass forward, in which each value is an affine form and an interval.

The forms have no constraints, so the set is a zonotope.
"""

import numpy as np

from starreach.base.clock import Deadline
from starreach.engines.bounders import Bounds
from starreach.engines.bounders.zonotope.clauses import Clauses
from starreach.engines.bounders.zonotope.passes import Pass, attempts
from starreach.engines.problem import Problem


def bound(problem: Problem, deadline: Deadline) -> Bounds:
    """The best pass that does not overflow: float32 generators, float64 ones, or none at all."""
    program, settings = problem.program, problem.settings
    clauses, lower = Clauses(program, problem.prop), np.full(problem.prop.clause_count, -np.inf)
    for dtype, variables in attempts(program, settings.uses_star):
        forward = Pass(
            program,
            problem.box,
            dtype=dtype,
            arithmetic=settings.arithmetic,
            variables=variables,
            clauses=clauses,
        )
        forward.finish(deadline, clauses.end)
        lower = np.maximum(lower, forward.lower)
        if lower.min() > -np.inf or deadline.passed:
            break
    return Bounds(lower, forward.corner)
