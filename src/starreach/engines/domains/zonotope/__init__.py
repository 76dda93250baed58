"""The zonotope domain, which runs the methods `star` and `interval`.

One pass goes forward through the program. Each value is an affine form in noise symbols that lie in
[−1, 1], together with an interval. An affine operation maps the forms exactly, and a non-linear one
is relaxed between parallel planes and adds a noise symbol. This is DeepZ (Singh, Gehr, Mirman,
Püschel and Vechev, "Fast and Effective Robustness Certification", NeurIPS 2018). It is also a star
set with no constraints, which gives the method its name.

Read `state` first, for the invariant. `passes` is the Python interface, and `driver` the compiled
loop, which calls `affine` and `elementwise`. The loop pauses for `vectors` and for
`order_reduction`. `margins` turns the outputs into bounds on a property.
"""

from functools import partial

import numpy as np

from starreach.base.clock import Deadline
from starreach.engines.domains import Bounds
from starreach.engines.domains.zonotope.clauses import Clauses
from starreach.engines.domains.zonotope.passes import ZonotopePass, attempts, problem_sources
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.problem import Problem
from starreach.ir.packed import Packed


def bound(problem: Problem, deadline: Deadline) -> Bounds:
    """Bound each clause by the best pass that does not overflow.

    It tries float32 generators, then float64 ones, and then intervals alone. A long sequence may
    get a low-order pass first, which ends the query if it proves every clause.
    """
    program, settings = problem.program, problem.settings
    clauses = Clauses(program, problem.prop)
    new_pass = partial(
        ZonotopePass,
        program,
        problem_sources(problem),
        arithmetic=settings.arithmetic,
        clauses=clauses,
    )
    tries = attempts(program, settings.uses_star)
    first_lower = lower = np.full(problem.prop.clause_count, -np.inf)
    if settings.uses_star and _suits_low_order(clauses.packed):
        first = _low_order_pass(
            new_pass(dtype=tries[0][0], max_columns=HEURISTICS.low_order_symbols), clauses, deadline
        )
        first_lower = first.lower
        if first_lower.min() > 0:
            return first
    for dtype, symbols in tries:
        forward = new_pass(dtype=dtype, symbols=symbols)
        forward.finish(deadline, clauses.end)
        lower = np.maximum(lower, forward.lower)
        if lower.min() > -np.inf or deadline.passed:
            break
    return Bounds(np.maximum(lower, first_lower), forward.corner)


def _suits_low_order(packed: Packed) -> bool:
    """Tell whether a pass with few noise symbols may prove a query, at a fraction of the cost.

    A model with a long memory keeps nearly every noise symbol, so a full pass is quadratic in the
    steps until it meets the limit of order reduction. The few symbols must hold three steps' new
    ones.
    """
    steps, columns = packed.ops["step"][-1], packed.slots["shared"].sum()
    return bool(
        steps > HEURISTICS.low_order_min_steps
        and HEURISTICS.low_order_min_symbols < columns < steps * HEURISTICS.low_order_symbols / 3
    )


def _low_order_pass(forward: ZonotopePass, clauses: Clauses, deadline: Deadline) -> Bounds:
    """Run until a clause is seen to stay unproved, which calls for the full pass anyway."""
    for stop in np.linspace(0, clauses.end, 17, dtype=int)[1:].tolist():
        if not forward.finish(deadline, stop):
            break
        if (forward.lower[clauses.table.ready < stop] <= 0).any():
            break
    return Bounds(forward.lower, forward.corner)
