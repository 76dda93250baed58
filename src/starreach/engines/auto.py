"""The default method: cheap stages first, all under one deadline."""

import numpy as np

from starreach.base.clock import Deadline
from starreach.engines.attack import Attack
from starreach.engines.one_pass import forward_bounds, program_for
from starreach.engines.query import Outcome, Query
from starreach.engines.settings import Settings


def decide(query: Query, settings: Settings, deadline: Deadline) -> Outcome:
    program = program_for(query.graph, query.logits, settings)
    margins = query.prop.clause_margins(
        forward_bounds(program, query.box, query.prop, settings, deadline)
    )
    if margins.min() > 0:
        return Outcome(float(margins.min()), "star")
    attack = Attack(query)
    for steps in (10, 30):
        if (found := attack.round(np.flatnonzero(margins <= 0), steps, deadline)) is not None:
            return Outcome(float(margins.min()), "attack", found)
    return Outcome(float(margins.min()), "star", timed_out=deadline.passed)
