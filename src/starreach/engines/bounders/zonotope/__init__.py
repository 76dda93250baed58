"""`star` and `interval`: one pass forward, in which each value is an affine form and an interval.

The forms have no constraints, so the set is a zonotope.
"""

import numpy as np

from starreach.base.clock import Deadline
from starreach.engines.bounders import Bounds
from starreach.engines.bounders.zonotope.clauses import Clauses
from starreach.engines.bounders.zonotope.passes import Pass, attempts
from starreach.engines.problem import Problem
from starreach.graph.packed import Packed

#: A pass over more time steps than this is first tried with at most so many columns.
LONG, SKETCH_COLUMNS = 64, 3000


def bound(problem: Problem, deadline: Deadline) -> Bounds:
    """The best pass that does not overflow: float32 generators, float64 ones, or none at all."""
    program, settings = problem.program, problem.settings
    clauses = Clauses(program, problem.prop)

    def run(dtype: type[np.floating], variables: bool, max_columns: int | None = None) -> Pass:
        forward = Pass(
            program,
            problem.box,
            dtype=dtype,
            arithmetic=settings.arithmetic,
            variables=variables,
            clauses=clauses,
            max_columns=max_columns,
        )
        forward.finish(deadline, clauses.end)
        return forward

    tries = attempts(program, settings.uses_star)
    sketched = lower = np.full(problem.prop.clause_count, -np.inf)
    if settings.uses_star and _suits_sketch(clauses.packed):
        forward = run(*tries[0], SKETCH_COLUMNS)
        if (sketched := forward.lower).min() > 0:
            return Bounds(sketched, forward.corner)
        del forward  # so that the next pass gets its arena
    for dtype, variables in tries:
        forward = run(dtype, variables)
        lower = np.maximum(lower, forward.lower)
        if lower.min() > -np.inf or deadline.passed:
            break
    return Bounds(np.maximum(lower, sketched), forward.corner)


def _suits_sketch(packed: Packed) -> bool:
    """Whether a pass with few columns may well prove a query, at a fraction of the cost.

    A model with a long memory keeps nearly every column, so a full pass is quadratic in the steps
    until it meets the limits of `folding`. The few columns must hold several steps' new ones.
    """
    steps = packed.ops["step"][-1]
    return bool(steps > LONG and 3 * packed.slots["shared"].sum() < steps * SKETCH_COLUMNS)
