"""The default method: cheap stages first, all under one deadline."""

from dataclasses import replace

import numpy as np

from starreach.base import clock
from starreach.base.clock import Deadline
from starreach.engines.attack import Attack
from starreach.engines.branching.search import Search
from starreach.engines.one_pass import deeppoly_bounds, forward_bounds, program_for
from starreach.engines.query import Outcome, Query
from starreach.engines.settings import Settings

SHORT_ATTACK, LONG_ATTACK = 10, 40  # steps
ATTACK_ROUNDS = 6
#: Shares of the time left.
DEEPPOLY_SHARE, ATTACK_SHARE = 0.25, 0.1


def decide(query: Query, settings: Settings, deadline: Deadline) -> Outcome:
    """Star, a short attack, DeepPoly, a longer attack, then branch and bound on the open rivals.

    The star goes first as it costs no more than the attack, and gives every query a bound.
    """
    program, box, prop = program_for(query.graph, query.logits, settings), query.box, query.prop
    atoms = forward_bounds(program, box, prop, settings, deadline)
    margins = prop.clause_margins(atoms)
    if margins.min() > 0:
        return Outcome(float(margins.min()), "star")
    attack = Attack(query)
    found = attack.round(np.flatnonzero(margins <= 0), SHORT_ATTACK, deadline)
    if found is not None or deadline.passed:
        return Outcome(
            float(margins.min()), "star" if found is None else "attack", found, found is None
        )
    with clock.paused():
        from starreach.engines import exact
    if exact.is_piecewise_linear(program):
        outcome = exact.decide(query, settings, deadline)
        return replace(outcome, margin_lower=max(outcome.margin_lower, float(margins.min())))
    refined = deeppoly_bounds(program, box, prop, settings, deadline.share(DEEPPOLY_SHARE))
    atoms = np.maximum(atoms, refined)
    margins = prop.clause_margins(atoms)
    if margins.min() > 0:
        return Outcome(float(margins.min()), "deeppoly")
    until = deadline.share(ATTACK_SHARE)
    for _ in range(ATTACK_ROUNDS):
        if (found := attack.round(np.flatnonzero(margins <= 0), LONG_ATTACK, until)) is not None:
            return Outcome(float(margins.min()), "attack", found)
        if until.passed:
            break
    return Search(query, program, settings.arithmetic, deadline).run(atoms, attack)
