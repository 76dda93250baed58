"""`exact-star`: split until the answer is exact, or the budget is spent (docs/stars.md)."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Floats
from starreach.base.clock import Deadline
from starreach.engines.bounders import lp as star_lp
from starreach.engines.bounders.lp.walk import Walk, is_piecewise
from starreach.engines.exact import neurons
from starreach.engines.exact.network import network_of
from starreach.engines.exact.search import Search
from starreach.engines.exact.unions import linear_pieces, refined_pieces
from starreach.engines.query import Outcome, Query
from starreach.engines.settings import Settings
from starreach.graph.nodes import Binary, Unary
from starreach.graph.ops import Affine, Load, Program
from starreach.sets.star import Star
from starreach.sets.union import StarUnion

#: Halving boxes is the fastest search for few free inputs, and hopeless for many.
FEW_INPUTS, MAX_BOX_INPUTS = 7, 24
#: Each search's first turn, in seconds. Turns then double.
FIRST_TURN = 0.05


def is_piecewise_linear(program: Program) -> bool:
    return _only_bends(program, range(len(program.ops)))


def _only_bends(program: Program, indices: Iterable[int]) -> bool:
    return all(
        isinstance(op, Load | Affine) or (isinstance(op, Unary | Binary) and is_piecewise(op))
        for op in map(program.ops.__getitem__, indices)
    )


def _compiled_searches(
    walk: Walk, query: Query, bounds: Floats, jobs: int
) -> dict[Search[Any], float]:
    """The searches that need no LP, each with its share of the time."""
    if (built := network_of(walk, query.prop)) is None:
        return {}
    with clock.paused():
        from starreach.engines.exact.compiled import CompiledExplorer, can_tighten

    (network, free, ranges), searches = built, {}
    for boxes, share in compiled_shares(len(free)).items():
        if not boxes or can_tighten(network):
            explorer = CompiledExplorer(network, free, query.box, boxes=boxes)
            searches[Search(explorer, explorer.roots(ranges, bounds), jobs)] = share
    return searches


def compiled_shares(inputs: int) -> dict[bool, float]:
    """For halving boxes (True) and for cutting neurons, against 1 for the search by LP."""
    if inputs > MAX_BOX_INPUTS:
        return {False: 8.0}
    return {True: 16.0, False: 1.0} if inputs <= FEW_INPUTS else {False: 8.0, True: 8.0}


def decide(query: Query, settings: Settings, deadline: Deadline) -> Outcome:
    """Up to three searches take turns, and the first to finish decides. That by LP is complete."""
    if deadline.passed or (walk := star_lp.walk_for(query, settings, deadline)).overflowed:
        return Outcome(-np.inf, "exact-star", timed_out=deadline.passed)
    bounds, ranges = np.full(query.prop.clause[-1] + 1, -np.inf), walk.ranges[:2]
    if settings.method == "exact-star":  # `auto` wants the verdict, not the best single pass
        bounds, ranges = star_lp.clause_bounds(walk, query.prop, deadline)
    margin, found = float(bounds.min()), None

    shares: dict[Search[Any], float] = {}
    plain = walk.moving and _only_bends(walk.program, walk.moving) and settings.max_stars is None
    if margin <= 0 and plain and not deadline.passed:
        shares = _compiled_searches(walk, query, bounds, settings.jobs)
    explorer = neurons.NeuronExplorer(walk, query.prop, settings)
    shares[Search(explorer, [neurons.Branch((), ranges, bounds)], settings.jobs)] = 1.0
    turn = FIRST_TURN
    while margin <= 0 and found is None and shares and not deadline.passed:
        for search, share in list(shares.items()):
            found = search.run(Deadline(turn * share), deadline, query.witness)
            margin = max(margin, search.bound)
            if margin > 0 or found is not None:
                break
            if search.finished:
                del shares[search]
        turn *= 2
    if margin == np.inf:
        raise ArithmeticError("exact-star found no output for a box of inputs")
    undecided = margin <= 0 and found is None
    return Outcome(margin, "exact-star", found, timed_out=undecided and deadline.passed)


def reach(program: Program, star: Star, settings: Settings, deadline: Deadline) -> StarUnion:
    walk = star_lp.walk_from(program, star, settings, deadline)
    root = star_lp.enclose(walk, deadline)
    pieces, exact = [root.output], False
    if not walk.overflowed and _only_bends(program, walk.moving):
        pieces, exact = linear_pieces(walk, root.output, settings, deadline)
    elif not walk.overflowed:
        pieces = refined_pieces(walk, root, settings, deadline)
    box = root.output.lower, root.output.upper
    stars = [
        Star.from_parts(x.within(*box), program.outputs.shape) for x in pieces or [root.output]
    ]
    return StarUnion(stars, exact=exact and settings.arithmetic == "real")
