"""Exact images under piecewise-linear functions: cut at each bend until every unit is linear."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.clock import Deadline
from starreach.base.errors import InputError
from starreach.relaxations.functions import Fn, Fn2, kinks
from starreach.relaxations.polygon import DL, DU
from starreach.sets.enclosure import Enclosure
from starreach.sets.forms import Forms
from starreach.sets.nonlinear import NEGLIGIBLE, region_of, relax
from starreach.sets.predicate import Optimiser, Predicate


def cut(x: Enclosure, unit: int, at: float, sign: float) -> Enclosure:
    """The part of x where sign·(x[unit] − at) ≤ 0."""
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
    def depths(self) -> tuple[Floats, Floats]:
        """How far each unit reaches past a bend on its shorter side, or 0; and that bend."""
        x = self.switch
        bends = np.array(kinks(self.function, self.p, self.q) or [np.nan])[:, None]
        depth = np.minimum(bends - x.lower, x.upper - bends)
        rounding = NEGLIGIBLE * (np.abs(x.forms.centre) + x.forms.spread) + 4 * x.forms.error
        depth = np.where(depth > rounding, depth, 0.0)
        return depth.max(axis=0), bends[depth.argmax(axis=0), 0]

    def next_cut(
        self, solver: str = "highs", deadline: Deadline | None = None
    ) -> tuple[Piecewise, tuple[int, float] | None]:
        """A (unit, bend) that is really crossed, if any, and the bounds learnt on the way."""
        depth, bends = self.depths()
        x, state, optimiser = self.switch, self, None
        while depth.any() and not state.switch.predicate.is_impossible:
            unit = int(depth.argmax())
            optimiser = optimiser or Optimiser(x.forms, x.predicate, solver)
            lower, upper = state.switch.lower.copy(), state.switch.upper.copy()
            at = float(bends[unit])
            lower[unit] = max(lower[unit], optimiser.minimise(unit, 1.0, deadline).bound)
            if lower[unit] < at:
                upper[unit] = min(upper[unit], -optimiser.minimise(unit, -1.0, deadline).bound)
            state = replace(self, switch=state.switch.within(lower, upper))
            depth, bends = state.depths()
            if depth[unit] and bends[unit] == at and not state.switch.predicate.is_impossible:
                return state, (unit, at)
        return state, None

    def halves(self, unit: int, at: float) -> list[Piecewise]:
        return [replace(self, switch=cut(self.switch, unit, at, sign)) for sign in (1.0, -1.0)]

    def applied(self, slack: Floats | None = None, max_rows: float = np.inf) -> Enclosure:
        """The image: exact for the units that cross no bend, relaxed for the others."""
        operands, region = [self.switch], None
        if len(self.operands) == 2:
            operands = [x.given(self.switch.predicate) for x in self.operands]
            region = region_of(self.function, operands)
            region[:, DL], region[:, DU] = self.switch.lower, self.switch.upper
        return relax(
            self.function, operands, self.p, self.q, region=region, slack=slack, max_rows=max_rows
        )


def split(
    function: Fn | Fn2, operands: Sequence[Enclosure], p: float, q: float, max_stars: int
) -> tuple[list[Enclosure], bool]:
    """Stars that cover the image, and whether their union is the image."""
    if max_stars < 1:
        raise InputError(f"max_stars must be at least 1, not {max_stars}")
    stack, exact = [Piecewise.of(function, operands, p, q)], True
    pieces: list[Enclosure] = []
    while stack:
        state, bend = stack.pop().next_cut()
        if bend is not None and len(pieces) + len(stack) + 2 <= max_stars:
            stack += state.halves(*bend)
        elif not state.switch.predicate.is_impossible:
            pieces.append(state.applied())
            exact &= bend is None and bool(np.isfinite(pieces[-1].forms.error).all())
    return pieces, exact
