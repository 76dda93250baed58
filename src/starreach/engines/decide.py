"""Answers a query by any method."""

from importlib import import_module

import numpy as np

from starreach.base import clock
from starreach.base.clock import Deadline
from starreach.engines import auto
from starreach.engines.one_pass import deeppoly_bounds, forward_bounds, program_for
from starreach.engines.query import Outcome, Query
from starreach.engines.settings import Settings

#: The methods that refine the star with LPs. Their solvers load only when they are used.
LP_ENGINES = {"star-lp": "starreach.engines.bounders.lp", "exact-star": "starreach.engines.exact"}


def decide(query: Query, settings: Settings) -> Outcome:
    """Every method but `interval` starts from the star's bound, so none is looser than it."""
    deadline, method, prop = Deadline(settings.timeout), settings.method, query.prop
    if method == "auto":
        return auto.decide(query, settings, deadline)
    program = program_for(query.graph, query.logits, settings)
    atoms = forward_bounds(program, query.box, prop, settings, deadline)
    if method == "deeppoly" and (not settings.uses_star or prop.clause_margins(atoms).min() <= 0):
        atoms = np.maximum(atoms, deeppoly_bounds(program, query.box, prop, settings, deadline))
    margin, counterexample = float(prop.clause_margins(atoms).min()), None
    if method in LP_ENGINES:
        with clock.paused():
            engine = import_module(LP_ENGINES[method])
        refined = engine.decide(query, settings, deadline)
        margin, counterexample = max(margin, refined.margin_lower), refined.counterexample
    undecided = margin <= 0 and counterexample is None
    return Outcome(margin, method, counterexample, timed_out=undecided and deadline.passed)
