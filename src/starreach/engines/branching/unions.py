"""Reachable sets as unions of stars, for `reach` with `exact-star`.

A piecewise-linear program is enumerated layer by layer, with `sets.splitting`. For any other
program, the widest star is split until the budget is spent.
"""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import count

import numpy as np

from starreach.base.clock import Deadline
from starreach.engines.branching.relu_splitting_lp import Splitter
from starreach.engines.domains.star_lp.walk import Cut, Trace, Values, Walk, parameters
from starreach.engines.settings import Settings
from starreach.ir.nodes import Binary, Unary
from starreach.sets.enclosure import Enclosure
from starreach.sets.splitting import Piecewise

#: Splitting stops when the union holds this many numbers.
MAX_ENTRIES = 30_000_000


def linear_pieces(
    walk: Walk,
    sources: Sequence[Enclosure],
    cover: Callable[[], Enclosure],
    settings: Settings,
    deadline: Deadline,
) -> tuple[list[Enclosure], bool]:
    """Enumerate the image of a piecewise-linear program, depth first.

    Args:
        walk: The program, on a set that holds all the sources.
        sources: The stars whose union is the input.
        cover: Gives one star that holds every output. A branch that is still open when the time or
            the memory runs out becomes that star, under the branch's cuts.
        settings: `max_stars` limits the count. Past it, units are relaxed and not split.
        deadline: When to stop splitting.

    Returns:
        The stars, and whether their union is the image up to rounding.
    """
    stack = [(-1, Values(), source.predicate, source) for source in reversed(sources)]
    stars: list[Enclosure] = []
    outputs, cover = walk.program.outputs.ravel(), cache(cover)
    rounding = 1e-7 * (1 + np.abs(walk.ranges.lower[outputs]) + np.abs(walk.ranges.upper[outputs]))
    held, exact = 0, True
    while stack:
        done, values, known, source = stack.pop()
        for i in walk.moving[bisect_right(walk.moving, done) :]:
            op = walk.program.ops[i]
            if not isinstance(op, Unary | Binary):
                values = walk.store(values, i, walk.linear(i, values, source))
                continue
            if deadline.passed or held > MAX_ENTRIES:
                stars.append(replace(cover().given(known), tight=True))
                exact = False
                break
            state = Piecewise.of(op.function, walk.operands(op, values, known), *parameters(op))
            room = min(
                (settings.max_stars or np.inf) - len(stars) - len(stack),
                1 + (MAX_ENTRIES - held) / (state.switch.entries + 1),
            )
            slack = walk.ranges.slack[walk.slots(i)]
            pieces, linear = state.split(room, walk.solver, deadline, slack)
            stack += [(i, walk.store(values, i, x), x.predicate, source) for x in reversed(pieces)]
            exact &= linear
            break
        else:
            stars.append(star := walk.output(values, known))
            held += star.entries
            exact &= bool((star.forms.error <= rounding).all())
    return stars, exact


def refined_pieces(
    walk: Walk, root: Trace, settings: Settings, deadline: Deadline
) -> list[Enclosure]:
    """Cover the image of any program with stars, of which `root` is the first."""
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
        return output.entries + 2 * len(trace.lower)

    held = add((), root) if splitter.split_ops else 0
    while heap and heap[0][3] and not deadline.passed and held < MAX_ENTRIES:
        if len(heap) + len(final) >= (settings.max_stars or np.inf):
            break
        _, _, cuts, sides, parent = heapq.heappop(heap)
        held += sum(add((*cuts, side), parent) for side in sides) - parent.output.entries
    return [*dict.fromkeys(final), *(entry[4].output for entry in heap)] or [root.output]
