"""`exact-star`: split until the answer is exact, or the budget is spent (docs/stars.md)."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Floats
from starreach.base.clock import Deadline
from starreach.engines import star_lp
from starreach.engines.exact import neurons
from starreach.engines.exact.network import network_of
from starreach.engines.exact.search import Search
from starreach.engines.exact.unions import linear_pieces, refined_pieces
from starreach.engines.query import Outcome, Query
from starreach.engines.settings import Settings
from starreach.engines.star_lp.walk import Walk, is_piecewise
from starreach.graph.nodes import Binary, Unary
from starreach.graph.ops import Affine, Load, Program
from starreach.sets.star import Star
from starreach.sets.union import StarUnion

#: With more free inputs than this, only neurons are split.
MAX_BOX_INPUTS = 24
#: Each search's first turn, in seconds. Turns then double.
FIRST_TURN = 0.1


def is_piecewise_linear(program: Program) -> bool:
    return _only_bends(program, range(len(program.ops)))


def _only_bends(program: Program, indices: Iterable[int]) -> bool:
    return all(
        isinstance(op, Load | Affine) or (isinstance(op, Unary | Binary) and is_piecewise(op))
        for op in map(program.ops.__getitem__, indices)
    )


def _box_search(walk: Walk, query: Query, bounds: Floats, jobs: int) -> Search[Any] | None:
    if (built := network_of(walk, query.prop)) is None:
        return None
    with clock.paused():
        from starreach.engines.exact.boxes import BoxExplorer

    network, free, ranges = built
    explorer = BoxExplorer(network, free, query.box)
    return Search(explorer, explorer.branch(np.concatenate([*ranges, bounds, [0.0]])), jobs)


def decide(query: Query, settings: Settings, deadline: Deadline) -> Outcome:
    """Searches over boxes and over neurons take turns, and the first to finish decides."""
    if deadline.passed or (walk := star_lp.walk_for(query, settings, deadline)).overflowed:
        return Outcome(-np.inf, "exact-star", timed_out=deadline.passed)
    bounds, ranges = np.full(query.prop.clause[-1] + 1, -np.inf), walk.ranges[:2]
    if settings.method == "exact-star":  # `auto` wants the verdict, not the best single pass
        bounds, ranges = star_lp.clause_bounds(walk, query.prop, deadline)
    margin, found = float(bounds.min()), None

    explorer = neurons.NeuronExplorer(walk, query.prop, settings)
    shares: dict[Search[Any], float] = {
        Search(explorer, neurons.Branch((), ranges, bounds), settings.jobs): 1.0
    }
    inputs = len(walk.source.forms.variables)
    few = 0 < inputs <= MAX_BOX_INPUTS and settings.max_stars is None
    if margin <= 0 and few and _only_bends(walk.program, walk.moving) and not deadline.passed:
        boxes = _box_search(walk, query, bounds, settings.jobs)
        # The cost of splitting boxes grows steeply with the inputs.
        shares = shares if boxes is None else {boxes: 2.0 ** (5 - inputs / 3), **shares}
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


def reach(
    program: Program, star: Star, settings: Settings, deadline: Deadline | None = None
) -> StarUnion:
    deadline = deadline or Deadline(settings.timeout)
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
