"""`star` and `interval`: one pass forward, in which each value is an affine form and an interval.

The forms have no constraints, so the set is a zonotope.
"""

from functools import partial

import numpy as np

from starreach.base.clock import Deadline
from starreach.engines.domains import Bounds
from starreach.engines.domains.zonotope.clauses import Clauses
from starreach.engines.domains.zonotope.order_reduction import MAX_COLUMNS
from starreach.engines.domains.zonotope.passes import Pass, attempts, problem_sources
from starreach.engines.problem import Problem
from starreach.ir.packed import Packed

#: A pass over more time steps than this may first be tried with so few columns.
LONG, SKETCH_COLUMNS = 64, 3000


def bound(problem: Problem, deadline: Deadline) -> Bounds:
    """The best pass that does not overflow: float32 generators, float64 ones, or none at all."""
    program, settings = problem.program, problem.settings
    clauses = Clauses(program, problem.prop)
    new_pass = partial(
        Pass, program, problem_sources(problem), arithmetic=settings.arithmetic, clauses=clauses
    )
    tries = attempts(program, settings.uses_star)
    sketched = lower = np.full(problem.prop.clause_count, -np.inf)
    if settings.uses_star and _suits_sketch(clauses.packed):
        sketch = _sketch(new_pass(dtype=tries[0][0], max_columns=SKETCH_COLUMNS), clauses, deadline)
        sketched = sketch.lower
        if sketched.min() > 0:
            return sketch
    for dtype, variables in tries:
        forward = new_pass(dtype=dtype, variables=variables)
        forward.finish(deadline, clauses.end)
        lower = np.maximum(lower, forward.lower)
        if lower.min() > -np.inf or deadline.passed:
            break
    return Bounds(np.maximum(lower, sketched), forward.corner)


def _suits_sketch(packed: Packed) -> bool:
    """Whether a pass with few columns may well prove a query, at a fraction of the cost.

    A model with a long memory keeps nearly every column, so a full pass is quadratic in the steps
    until it meets the limit of `folding`. The few columns must hold three steps' new ones.
    """
    steps, columns = packed.ops["step"][-1], packed.slots["shared"].sum()
    return bool(steps > LONG and 3 * MAX_COLUMNS < columns < steps * SKETCH_COLUMNS / 3)


def _sketch(forward: Pass, clauses: Clauses, deadline: Deadline) -> Bounds:
    """Run until a clause is seen to stay open, which calls for the full pass anyway."""
    for stop in np.linspace(0, clauses.end, 17, dtype=int)[1:].tolist():
        if not forward.finish(deadline, stop):
            break
        if (forward.lower[clauses.table.ready < stop] <= 0).any():
            break
    return Bounds(forward.lower, forward.corner)
