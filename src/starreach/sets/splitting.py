"""Exact images under piecewise-linear functions.

A star is cut at each bend that it crosses, until every unit is linear on each piece. This is the
exact-star method (Tran et al., "Star-based reachability analysis of deep neural networks", FM
2019). As in nnenum (Bak et al., "Improved geometric path enumeration for verifying ReLU neural
networks", CAV 2020), cheap bounds and known points decide most signs before any LP does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.clock import Deadline
from starreach.relaxations.functions import Fn, Fn2, kinks
from starreach.relaxations.polygon import DL, DU
from starreach.sets.enclosure import Enclosure
from starreach.sets.forms import Forms
from starreach.sets.intervals import add_down, add_up
from starreach.sets.nonlinear import NEGLIGIBLE, preactivation_bounds, relax
from starreach.sets.predicate import Constraints, Optimiser, Predicate


def cut(x: Enclosure, unit: int, at: float, sign: float) -> Enclosure:
    """Return the part of x where sign·(x[unit] − at) ≤ 0."""
    excess = x.forms.take(np.array([unit])) - Forms.constant(np.array([at]))
    lower, upper = x.lower.copy(), x.upper.copy()
    (upper if sign > 0 else lower)[unit] = at
    return x.given(Predicate.nonpositive(excess if sign > 0 else -excess)).within(lower, upper)


@dataclass(frozen=True, eq=False)
class Piecewise:
    """A piecewise-linear function about to be applied. `switch` is x, or x − y for a maximum."""

    function: Fn | Fn2
    operands: Sequence[Enclosure]
    p: float
    q: float
    switch: Enclosure

    @classmethod
    def of(cls, function: Fn | Fn2, operands: Sequence[Enclosure], p: float, q: float) -> Piecewise:
        switch = operands[0] if len(operands) == 1 else operands[0] + -operands[1]
        return cls(function, operands, p, q, switch)

    @np.errstate(all="ignore")
    def _crossings(self) -> tuple[Floats, Floats, Floats]:
        """Return the bends, each unit's rounding, and how far it passes each, [bends, units]."""
        x = self.switch
        bends = np.array(kinks(self.function, self.p, self.q) or [np.nan])
        depth = np.minimum(bends[:, None] - x.lower, x.upper - bends[:, None])
        rounding = NEGLIGIBLE * x.forms.size + 4 * x.forms.error
        return bends, rounding, np.where(depth > rounding, depth, 0.0)

    def depths(self) -> tuple[Floats, Floats]:
        """Return how far each unit passes a bend on its shorter side, or 0, and that bend."""
        bends, _, depth = self._crossings()
        return depth.max(axis=0), bends[depth.argmax(axis=0)]

    def applied(self, slack: Floats | None = None, max_rows: float = np.inf) -> Enclosure:
        """Return the image: exact for the units that cross no bend, and relaxed for the others."""
        operands, bounds = [self.switch], None
        if len(self.operands) == 2:
            operands = [x.given(self.switch.predicate) for x in self.operands]
            bounds = preactivation_bounds(self.function, operands)
            bounds[:, DL], bounds[:, DU] = self.switch.lower, self.switch.upper
        return relax(
            self.function, operands, self.p, self.q, bounds=bounds, slack=slack, max_rows=max_rows
        )

    def split(
        self,
        max_stars: float,
        solver: str = "highs",
        deadline: Deadline | None = None,
        slack: Floats | None = None,
    ) -> tuple[list[Enclosure], bool]:
        """Return stars that cover the image, and whether their union is the image.

        Args:
            max_stars: The most stars to make. Past it, or past the deadline, units are relaxed.
            solver: The name of the LP solver.
            deadline: When to stop splitting.
            slack: How far each unit's true value may be from the function's.
        """
        x, images, exact = self.switch, [], True
        for switch, linear in (
            []
            if x.predicate.is_impossible
            else self._pieces(max_stars, solver, deadline or Deadline())
        ):
            image = replace(self, switch=switch).applied(slack, 0 if linear else np.inf)
            image.implied = linear and x.implied
            exact &= linear and bool(image.forms.error.sum() < np.inf)
            images.append(image)
        return images, exact

    @np.errstate(all="ignore")
    def _pieces(
        self, max_stars: float, solver: str, deadline: Deadline
    ) -> list[tuple[Enclosure, bool]]:
        """Cut the switch depth first. Return each piece, and whether it crosses no bend."""
        x, (bends, rounding, depth) = self.switch, self._crossings()
        crossed, units = np.nonzero(depth)
        if not len(units):
            return [(x, True)]
        # Hyperplane h has two sides. Side 2h says that its unit is above the bend, and side 2h + 1
        # that it is below. A side holds on a whole piece if `least`, a bound on its cost, is
        # at least its target.
        units, signs = units.repeat(2), np.where(np.arange(2 * len(units)) % 2, -1.0, 1.0)
        levels = signs * bends[crossed].repeat(2)
        optimiser = Optimiser(x.forms, x.predicate, solver)
        costs, offsets = optimiser.objectives(units, signs)
        targets = levels - rounding[units] - offsets
        # A piece is kept on one side by an upper limit on the opposite side's cost.
        limits = add_up(levels, -offsets)

        pieces: list[tuple[Enclosure, bool]] = []
        stack = [(optimiser.lp, np.full(len(units), -np.inf), np.arange(len(units)), list[int]())]
        while stack:
            lp, least, undecided, path = stack.pop()
            if len(undecided):
                found, _ = lp.minimise_all(
                    costs[undecided], deadline, targets[undecided], sides_only=True
                )
                if found[0] == np.inf:
                    continue
                least = least.copy()
                least[undecided] = np.maximum(least[undecided], found)
                short = found < targets[undecided]
                undecided = undecided[(short[::2] & short[1::2]).repeat(2)]
            if len(undecided) and len(pieces) + len(stack) + 2 <= max_stars and not deadline.passed:
                stack += [
                    (lp.with_row(costs[side], limits[side]), least, undecided[2:], [*path, side])
                    for side in undecided[:2].tolist()
                ][::-1]
                continue
            sides: Ints = np.array(path, np.int64)
            ends = add_down(offsets, least)
            ends[sides ^ 1] = np.maximum(ends[sides ^ 1], levels[sides ^ 1])
            lower, upper = x.lower.copy(), x.upper.copy()
            np.maximum.at(lower, units[::2], ends[::2])
            np.minimum.at(upper, units[::2], -ends[1::2])
            cuts = Predicate.of(Constraints(optimiser.variables, costs[sides], limits[sides]))
            piece = x.given(cuts).within(lower, upper, implied=True)
            if not piece.predicate.is_impossible:
                pieces.append((piece, not len(undecided)))
        return pieces
