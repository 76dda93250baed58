"""The DeepPoly domain: separate lower and upper planes, substituted back towards the input.

`analysis` relaxes a program and cites the method, `substitution` is the compiled back-substitution,
and `slopes` optimises the planes for one atom.
"""

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.clock import Deadline
from starreach.engines.domains import Bounds
from starreach.engines.domains.deep_networks import Triage, depths, is_deep_and_wide
from starreach.engines.domains.deeppoly.analysis import DeepPoly
from starreach.engines.domains.zonotope.passes import generator_types
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.problem import Problem
from starreach.engines.settings import Settings
from starreach.ir.ops import Program
from starreach.properties.linear import Property
from starreach.sets.box import Box


def analyse(problem: Problem, deadline: Deadline, narrowing: Deadline | None = None) -> DeepPoly:
    """Relax the whole program. The result is not `finished` on overflow, or if time ran out.

    Args:
        problem: The program, the set of inputs and the property.
        deadline: When to give up.
        narrowing: When to stop tightening pre-activation bounds. The default is a share of the
            time.
    """
    program = problem.program
    narrowing = narrowing or deadline.share(HEURISTICS.tightening_share)
    # Depth magnifies the rounding of float32 generators until it hides a small radius.
    deep = is_deep_and_wide(program)
    for dtype in [np.float64] if deep else generator_types(program):
        analysis = DeepPoly(problem, dtype, Triage(depths(program)) if deep else None)
        if analysis.run(deadline, narrowing) or deadline.passed:
            break
    return analysis


def bound(problem: Problem, deadline: Deadline) -> Bounds:
    """Bound each clause. The result carries the analysis, for slope optimisation to go on from."""
    analysis = analyse(problem, deadline)
    # In a deep, wide program no zonotope has run yet, to point to a corner.
    corner = analysis.forward.corner if is_deep_and_wide(problem.program) else None
    return Bounds(analysis.bound(deadline, 0.0), corner, analysis if analysis.finished else None)


def output_bounds(
    program: Program, box: Box, settings: Settings, deadline: Deadline
) -> tuple[Floats, Floats]:
    """Return DeepPoly's lower and upper bound on each flattened output, for `reach`."""
    sides = Property.between(*np.zeros((2, program.outputs.size)))
    problem = Problem(program, box, sides, settings)
    narrowing = None
    if settings.uses_star and is_deep_and_wide(program):
        # This stands in for the zonotope's pass, which `reach` never cuts short.
        deadline, narrowing = Deadline(), Deadline(settings.timeout)
    lower, upper = analyse(problem, deadline, narrowing).bound(deadline, np.inf).reshape(2, -1)
    return lower, -upper
