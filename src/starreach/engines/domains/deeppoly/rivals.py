"""Bounds for the open rivals, one at a time: optimised slopes, and then splits at kinks.

No slope helps where a bound leans on the chord over a kink. Each side of the kink is linear,
though, so the bound is the lower of two that lose nothing there. See docs/convolutions.md.
"""

import numpy as np

from starreach.base.arrays import Floats, Ints, runs
from starreach.base.clock import Deadline
from starreach.engines.domains.deeppoly.analysis import DeepPoly
from starreach.engines.domains.deeppoly.slopes import Slopes
from starreach.ir.packed import Kind
from starreach.relaxations import planes
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.polygon import DL, HIGH, LOW, OVER, UNDER, XL

#: The steps of the first optimisation, and of that after each split, which starts from good planes.
FIRST_STEPS, LATER_STEPS = range(30), range(3, 9)
#: The most splits on one path. It is given up if the largest chords that so many could remove would
#: not close the gap, at this share of their heights.
SPLITS, YIELD = 16, 0.4
KINKED = {int(f): f for f in (Fn.LEAKY_RELU, Fn.CLIP, Fn2.MAXIMUM)}


class _Tree:
    """A depth-first search over the kinks, which ends at the first branch that stays open."""

    def __init__(self, analysis: DeepPoly, atom: int, deadline: Deadline, enough: float) -> None:
        self._slopes, self._deadline, self._enough = Slopes(analysis, atom), deadline, enough
        ops, strips = analysis.forward.packed.ops, analysis.planes
        ops = ops[ops["kind"] == Kind.ELEMENTWISE]
        owners = np.repeat(np.arange(len(ops)), ops["size"])
        curves = runs(ops["curves"], ops["size"])
        # Exact planes are never split, so they stay valid and need not be put back after a branch.
        bent = (strips[curves, :, HIGH] - strips[curves, :, LOW]).max(axis=1) > planes.FLAT
        kinks = bent & np.isin(ops["function"], list(KINKED))[owners]
        self._bent, self._curves, self._ops = curves[bent], curves[kinks], ops[owners[kinks]]
        self._slots = runs(ops["first"], ops["size"])[kinks]

    @np.errstate(all="ignore")
    def _chords(self) -> tuple[Floats, Ints, Floats]:
        """For each kink: the most that its chord costs, and the column and place of its split."""
        slopes, function = self._slopes, self._ops["function"]
        pulls, is_clip = slopes.pulls[self._slots], function == Fn.CLIP
        columns = np.where(function == Fn2.MAXIMUM, DL, XL)
        places = np.where(is_clip, np.where(pulls > 0, self._ops["q"], self._ops["p"]), 0.0)
        low, high = (slopes.regions[self._curves, columns + side] for side in (0, 1))
        strips = slopes.planes[self._curves, np.where(pulls > 0, UNDER, OVER)]
        costs = np.abs(pulls) * (strips[:, HIGH] - strips[:, LOW])
        useful = (low < places) & (places < high) & ((pulls < 0) | is_clip) & (costs > 0)
        return np.where(useful, costs, 0.0), columns, places

    def bound(self, depth: int = 0) -> float:
        slopes, enough = self._slopes, self._enough
        own = slopes.optimise(LATER_STEPS if depth else FIRST_STEPS, self._deadline, enough)
        if not -np.inf < own <= enough or self._deadline.passed:
            return own
        costs, columns, places = self._chords()
        if not own + YIELD * np.sort(costs)[::-1][: SPLITS - depth].sum() > enough:
            return own
        k = int(costs.argmax())
        at, op, lowest = self._curves[k], self._ops[k], np.inf
        region, before = slopes.regions[at].copy(), slopes.planes[self._bent]
        for side in (0, 1):
            slopes.regions[at, columns[k] + side] = places[k]
            part = slopes.regions[at : at + 1]
            both = planes.planes(KINKED[op["function"]], part, op["p"], op["q"])
            slopes.planes[at] = np.array(both)[:, :, 0]
            lowest = min(lowest, self.bound(depth + 1))
            slopes.regions[at], slopes.planes[self._bent] = region, before
            if side == 0 and lowest <= enough:
                return own
        return max(own, lowest)


def atom_bound(analysis: DeepPoly, atom: int, deadline: Deadline, enough: float = 0.0) -> float:
    """After `analysis.run`: a lower bound on one atom, which is not pushed far above `enough`."""
    return _Tree(analysis, atom, deadline, enough).bound()


def bound(analysis: DeepPoly, clauses: Ints, deadline: Deadline) -> Floats:
    """After `analysis.bound`: try these clauses in turn, until one of them stays open."""
    prop, known = analysis.prop, analysis.atom_bounds
    lower = np.full(prop.clause_count, -np.inf)
    for clause in clauses.tolist():
        first, last = np.searchsorted(prop.clause, [clause, clause + 1]).tolist()
        lower[clause] = atom_bound(analysis, first + int(known[first:last].argmax()), deadline)
        if lower[clause] <= 0 or deadline.passed:
            break
    return lower
