"""Reachable sets as unions of stars."""

import heapq
from bisect import bisect_right
from dataclasses import replace
from itertools import count

import numpy as np

from starreach.base.clock import Deadline
from starreach.engines.branching.relu_splitting_lp import Splitter
from starreach.engines.domains import star_lp as lp
from starreach.engines.domains.star_lp.walk import Cut, Trace, Values, Walk, parameters
from starreach.engines.settings import Settings
from starreach.ir.nodes import Binary, Unary
from starreach.ir.ops import Program
from starreach.sets.enclosure import Enclosure
from starreach.sets.predicate import Predicate
from starreach.sets.splitting import Piecewise
from starreach.sets.star import Star, StarUnion
from starreach.solvers.matrices import stored

#: Splitting stops when the union holds this many numbers.
MAX_ENTRIES = 30_000_000


def _entries(star: Enclosure) -> int:
    return stored(star.forms.generators) + star.predicate.entries


def _advance(
    walk: Walk, done: int, values: Values, known: Predicate
) -> tuple[int, Values, Piecewise] | Enclosure:
    """Run the linear operations after `done`, up to the next bend or to the output."""
    for i in walk.moving[bisect_right(walk.moving, done) :]:
        op = walk.program.ops[i]
        if isinstance(op, Unary | Binary):
            operands = walk.operands(op, values, known)
            return i, values, Piecewise.of(op.function, operands, *parameters(op))
        values = walk.store(values, i, walk.linear(i, values))
    return walk.output(values, known)


def linear_pieces(
    walk: Walk, cover: Enclosure, settings: Settings, deadline: Deadline
) -> tuple[list[Enclosure], bool]:
    """The image of a piecewise-linear program, depth first, and whether it was finished.

    A branch that the budget leaves open gives `cover`, which holds every output, under its cuts.
    """
    stack = [_advance(walk, -1, {}, walk.source.predicate)]
    stars: list[Enclosure] = []
    held, exact = 0, True
    while stack:
        if isinstance(top := stack.pop(), Enclosure):
            stars.append(top)
            held += _entries(top)
            exact &= bool(
                (top.forms.error <= 1e-7 * (1 + np.abs(cover.upper) + np.abs(cover.lower))).all()
            )
            continue
        i, values, state = top
        spent = deadline.passed or held > MAX_ENTRIES
        state, bend = (state, None) if spent else state.next_cut(walk.solver, deadline)
        if state.switch.predicate.is_impossible:
            continue
        if spent or (bend and len(stars) + len(stack) + 2 > (settings.max_stars or np.inf)):
            stars.append(replace(cover.given(state.switch.predicate), tight=True))
            exact = False
        elif bend is not None:
            stack += [(i, values, half) for half in state.halves(*bend)]
        else:
            result = state.applied(walk.ranges.slack[walk.slots(i)], 0)
            stack.append(_advance(walk, i, walk.store(values, i, result), result.predicate))
    return stars, exact


def refined_pieces(
    walk: Walk, root: Trace, settings: Settings, deadline: Deadline
) -> list[Enclosure]:
    """Stars that cover the image of any program. The widest is split until the budget is spent."""
    splitter, order = Splitter(walk, settings), count()
    final: list[Enclosure] = []
    heap: list[tuple[float, int, tuple[Cut, ...], list[Cut], Trace]] = []

    def add(cuts: tuple[Cut, ...], parent: Trace) -> int:
        trace = splitter.run(cuts, (parent.lower, parent.upper), deadline)
        if trace is None:
            final.append(parent.output)
            return 0
        output = trace.output.within(parent.output.lower, parent.output.upper)
        output = output.settled(walk.solver, deadline) if cuts else parent.output
        if output.predicate.is_impossible:
            return 0
        sides = splitter.choose(trace, trace.output.forms)
        width = float((output.upper - output.lower).sum())
        entry = Trace(output, trace.lower, trace.upper)
        heapq.heappush(heap, (-width if sides else np.inf, next(order), cuts, sides, entry))
        return _entries(output) + 2 * len(trace.lower)

    held = add((), root) if splitter.watched else 0
    while heap and heap[0][3] and not deadline.passed and held < MAX_ENTRIES:
        if len(heap) + len(final) >= (settings.max_stars or np.inf):
            break
        _, _, cuts, sides, parent = heapq.heappop(heap)
        held += sum(add((*cuts, side), parent) for side in sides) - _entries(parent.output)
    return [*dict.fromkeys(final), *(entry[4].output for entry in heap)] or [root.output]


def refine(
    program: Program, source: Star, outer: Star, settings: Settings, deadline: Deadline
) -> StarUnion:
    walk = lp.walk_from(program, source, settings, deadline)
    root = lp.enclose(walk, deadline)
    pieces, exact = [root.output], False
    if not walk.overflowed and program.is_piecewise_linear(walk.moving):
        pieces, exact = linear_pieces(walk, root.output, settings, deadline)
    elif not walk.overflowed:
        pieces = refined_pieces(walk, root, settings, deadline)
    box = root.output.lower, root.output.upper
    stars = [
        Star.from_parts(x.within(*box), program.outputs.shape) for x in pieces or [root.output]
    ]
    union = StarUnion(stars, exact=exact and settings.arithmetic == "real")
    return union.within(
        *(side.reshape(outer.shape) for side in (outer.parts.lower, outer.parts.upper))
    )
