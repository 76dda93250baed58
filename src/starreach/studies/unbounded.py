"""Decides a case of a VNN-LIB file in which some input has no limit on one side, or on both.

The case is split into a finite box, which the engines decide like any other, and the rest. A
counterexample comes from the box, which grows until one is found. The rest can only be proved, on
the graph that `ir.unbounded` cuts where its values become bounded.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from starreach.base.clock import Deadline
from starreach.base.errors import UnsupportedError
from starreach.engines.decide import decide
from starreach.engines.query import Outcome, Query
from starreach.engines.settings import Settings
from starreach.importers.vnnlib.binding import ModelBinding
from starreach.importers.vnnlib.cases import UnsafeCase
from starreach.ir.unbounded import cut_unbounded

#: How far the box reaches on an unbounded side, in turn. Float32 ends at 2¹²⁸.
RADII = [2**bits for bits in (0, 3, 6, 10, 16, 24, 40, 59, 100)]
#: The share of the time left that one box gets, and then the proof of what is beyond it.
SHARE = 0.4


def decide_unbounded(
    case: UnsafeCase,
    binding: ModelBinding,
    settings: Settings,
    decide_box: Callable[[UnsafeCase, float], Outcome],
    deadline: Deadline,
) -> Outcome:
    """Decide a case that has unbounded sides.

    Args:
        case: The case.
        binding: The model that it is about.
        settings: The method. In float32 nothing is proved, since a large input may overflow.
        decide_box: Decides a case that has a box, within the given number of seconds.
        deadline: When to give up.
    """
    timed_out, can_prove = False, settings.arithmetic == "real"
    for radius in RADII:
        try:
            outcome = decide_box(case.within(radius), max(SHARE * deadline.left, 1e-3))
        except UnsupportedError:
            if radius == RADII[0]:
                raise
            break
        if outcome.counterexample is not None:
            return outcome
        timed_out |= outcome.timed_out
        if outcome.verdict == "verified" and can_prove:
            turn = deadline.share(SHARE)
            if (radius == RADII[0] and _is_safe(case, binding, settings, turn)) or all(
                _is_safe(part, binding, settings, turn) for part in case.beyond(radius)
            ):
                return outcome
    name, side = case.unbounded[0]
    return Outcome(
        timed_out=timed_out,
        note=f"{name.removeprefix('X:')} has no {'upper' if side > 0 else 'lower'} bound, and "
        "no proof covers all of its values; give it one",
    )


def _is_safe(
    case: UnsafeCase, binding: ModelBinding, settings: Settings, deadline: Deadline
) -> bool:
    """Try to prove, over the reals, that no input of an unbounded case is unsafe."""
    bounded = case.within(1)
    model, box = binding.for_case(bounded)
    ends = {-1: box.lower.ravel().copy(), 1: box.upper.ravel().copy()}
    for name, side in case.unbounded:
        ends[side][case.variables.inputs[name]] = side * np.inf
    try:
        cut = cut_unbounded(model.graph(box.lower.shape), ends[-1], ends[1])
    except UnsupportedError:
        return False
    sizes = np.maximum(-cut.lower, cut.upper)
    known = {name for name, column in case.columns.items() if sizes[column] < np.inf}
    # With fewer atoms a clause holds for more inputs, so a proof that it never does carries over.
    clauses = [
        tuple(atom for atom in clause if known.issuperset(name for name, _ in atom.coefficients))
        for clause in bounded.possible(cut.lower, cut.upper).clauses
    ]
    if not (clauses and all(clauses) and deadline.left):
        return not clauses
    prop = replace(bounded, clauses=clauses).safe(sizes)
    # A point that breaks the cut graph is no input, but it shows that this proof cannot succeed.
    query = Query(
        cut.graph, cut.box, prop, lambda x: prop.margin(cut.graph.evaluate(x)) <= 0, np.float64
    )
    return decide(query, replace(settings, timeout=max(deadline.left, 1e-3))).verdict == "verified"
