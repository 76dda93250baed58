"""A star without a shape or checks on its arguments: what the engines compute with.

`Star` wraps one enclosure, and `StarUnion` several.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from starreach.base.arrays import Array, Bools, Floats, Ints
from starreach.base.clock import Deadline
from starreach.base.errors import InputError
from starreach.base.rounding import TINY, UNIT
from starreach.sets import intervals
from starreach.sets.forms import Forms, fresh
from starreach.sets.intervals import add_up
from starreach.sets.predicate import Constraints, Optimiser, Predicate
from starreach.solvers import matrices
from starreach.solvers.lp import bounding_box
from starreach.solvers.matrices import Matrix

#: An interval that is within this fraction of a form's size from its bounds cuts nothing off.
SLIVER = 1e-12
#: A point that a set misses by under this fraction of its width may count as inside.
NEAR = 1e-10


class Origin(NamedTuple):
    """What a reachable set encloses: these `rows` of a graph's flat output, on the `source`."""

    source: Enclosure
    graph: Any
    rows: Ints
    #: How many calls of `reach` the graph is made of.
    layers: int
    #: The arrays that the graph shares with the user's layers, each with a hash of its content.
    weights: tuple[tuple[Array, int], ...]

    @property
    def is_current(self) -> bool:
        """Whether the graph is still what it was, as no weight has been edited in place since."""
        return all(hash(array.tobytes()) == checksum for array, checksum in self.weights)


@dataclass(eq=False, slots=True)
class Enclosure:
    """The set {forms(α) : predicate(α)} ∩ [lower, upper]. Build one with `of`, and never change it.

    Attributes:
        lower: Never looser than the forms' own bounds, and so is `upper`.
        tight: Whether LPs have had their turn on the bounds, so that `settled` runs none.
        implied: Whether the predicate is known to imply the interval, so that `explicit` adds
            nothing. A wrong True could only loosen a result.
        origin: What lets `reach` bound a chain of layers as one model. It is not stored.
        plain: Whether the interval is known to be only the forms' own, so that a map can skip it.
            A wrong True could only loosen a result.
    """

    forms: Forms
    predicate: Predicate
    lower: Floats
    upper: Floats
    tight: bool = False
    implied: bool = False
    origin: Origin | None = field(default=None, repr=False)
    plain: bool = False

    @classmethod
    def of(
        cls,
        forms: Forms,
        predicate: Predicate,
        lower: Floats | None = None,
        upper: Floats | None = None,
        *,
        tight: bool = False,
        implied: bool = False,
    ) -> Enclosure:
        """Make one. A NaN bound, or a row of forms that has overflowed, says nothing."""
        low, high = forms.bounds()
        if not intervals.all_finite(low):
            forms = forms.checked()
            low, high = forms.bounds()
        if lower is None or upper is None:
            return cls(forms, predicate, low, high, tight, True, plain=True)
        lower, upper = np.fmax(low, lower), np.fmin(high, upper)
        if np.count_nonzero(lower > upper):
            return cls(forms, predicate & Predicate.impossible(), low, high)
        return cls(forms, predicate, lower, upper, tight, implied)

    @classmethod
    def point(cls, x: Floats) -> Enclosure:
        return cls(Forms.constant(x), Predicate(), x, x, implied=True)

    @classmethod
    def box(cls, lower: Floats, upper: Floats) -> Enclosure:
        return cls.of(Forms.box(lower, upper), Predicate(), lower, upper)

    @classmethod
    def polytope(cls, matrix: Floats, limit: Floats) -> Enclosure:
        """Return {x : matrix @ x ≤ limit}, rescaled outward to variables in [−1, 1]."""
        if (box := bounding_box(matrix, limit)) is None:
            raise InputError("Cα ≤ d does not bound α; give each variable bounds of its own")
        whole = cls.box(np.minimum(*box), np.maximum(*box))
        return whole.given(Predicate.nonpositive(whole.forms.mapped(matrix, -limit)))

    @classmethod
    def stack(cls, parts: Sequence[Enclosure]) -> Enclosure:
        """Join the coordinates of several sets. Shared variables stay shared."""
        if len(parts) == 1:
            return parts[0]
        return cls(
            Forms.stack([part.forms for part in parts]),
            Predicate.all(part.predicate for part in parts),
            np.concatenate([part.lower for part in parts]),
            np.concatenate([part.upper for part in parts]),
            implied=all(part.implied for part in parts),
        )

    @classmethod
    @np.errstate(all="ignore")
    def convex_hull(cls, parts: Sequence[Enclosure]) -> Enclosure:
        """Return the convex hull, over new variables, of which the first choose among the parts.

        This is the disjunctive formulation of Balas ("Disjunctive programming", 1979). Part k has
        the weight λ = (1 + t)/2 and the variables β = λα, with |β| ≤ λ and Cβ ≤ λd. The weights sum
        to 1, and the point is the sum of λc + Vβ. Doubling makes every row exact in floats.
        """
        count, base = len(parts), parts[0].forms.centre
        points: list[tuple[int, Ints, Matrix]] = []
        rows = [(0, np.arange(count), np.repeat([[1.0], [-1.0]], count, axis=1))]
        limits, top, width = [np.array([2.0 - count, count - 2.0])], 2, count
        for k, part in enumerate(parts):
            variables, matrix, limit = part.explicit().predicate.over(part.forms.variables)
            m, own = len(variables), width + np.arange(len(variables))
            cube = matrices.diagonal(np.ones(m), np.arange(m), m)
            for block, sides in ((matrix, limit), (cube, np.ones(m)), (-cube, np.ones(m))):
                rows += [(top, own, 2 * block), (top, np.array([k]), -sides[:, None])]
                limits, top = [*limits, sides], top + len(sides)
            points.append((0, own[: len(part.forms.variables)], part.forms.generators))
            width += m
        # Offsets from one centre keep the rounding small for sets that are far from 0.
        halves = np.array([part.forms.centre - base for part in parts]).T / 2
        generators = matrices.assemble((len(base), width), [(0, np.arange(count), halves), *points])
        rounding = 4 * (count + 4) * UNIT * (np.abs(base) + np.abs(halves).sum(axis=1)) + TINY
        error = np.max([part.forms.error for part in parts], axis=0)
        forms = Forms(base + halves.sum(axis=1), fresh(width), generators, error).widened(rounding)
        matrix = matrices.assemble((top, width), rows)
        return cls.of(
            forms.checked(),
            Predicate.of(Constraints(forms.variables, matrix, np.concatenate(limits))),
            np.min([part.lower for part in parts], axis=0),
            np.max([part.upper for part in parts], axis=0),
        )

    def __len__(self) -> int:
        return len(self.lower)

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.forms, self.predicate, self.lower, self.upper, self.tight, self.implied
        return Enclosure, fields

    @property
    def entries(self) -> int:
        """How many numbers the generators and the constraints hold."""
        return matrices.stored(self.forms.generators) + self.predicate.entries

    def take(self, rows: Ints) -> Enclosure:
        """Return the projection on these coordinates."""
        if len(rows) == len(self) and not np.count_nonzero(rows != np.arange(len(rows))):
            return self
        origin = self.origin and self.origin._replace(rows=self.origin.rows[rows])
        ends = self.lower[rows], self.upper[rows]
        return Enclosure(
            self.forms.take(rows), self.predicate, *ends, self.tight, self.implied, origin
        )

    def __neg__(self) -> Enclosure:
        ends = -self.upper, -self.lower
        return Enclosure(-self.forms, self.predicate, *ends, self.tight, self.implied)

    def _sides(self) -> Floats:
        """Return minus the lower bounds and then the upper ones, which are all rounded upward."""
        return np.concatenate((-self.lower, self.upper))

    def plus(self, other: Enclosure, *, disjoint: bool = False) -> Enclosure:
        """Return the sum, in which a shared variable takes one value. See `Forms.plus`."""
        n, forms = len(self), self.forms.plus(other.forms, disjoint=disjoint)
        ends = add_up(self._sides(), other._sides())
        predicate, implied = self.predicate & other.predicate, self.implied and other.implied
        return self.of(forms, predicate, 0.0 - ends[:n], ends[n:], implied=implied)

    __add__ = plus

    def mapped(self, weight: Matrix, bias: Floats | None = None) -> Enclosure:
        """Return weight @ self + bias, where a 1-D weight is a diagonal."""
        forms = self.forms.mapped(weight, bias)
        if self.plain or not np.count_nonzero(self._cut_sides()):
            return self.of(forms, self.predicate)
        ends = intervals.mapped(weight, self.lower, self.upper, bias)
        return self.of(forms, self.predicate, *ends, implied=self.implied)

    def widened(self, slack: Floats) -> Enclosure:
        """Return every point within `slack` of this set."""
        n, ends = len(self), add_up(self._sides(), np.concatenate((slack, slack)))
        forms = self.forms.widened(slack)
        return self.of(forms, self.predicate, 0.0 - ends[:n], ends[n:], implied=self.implied)

    def within(self, lower: Floats, upper: Floats, *, implied: bool = False) -> Enclosure:
        """Return the part in a box. With `implied`, the box is known to hold the whole set."""
        lower, upper = np.fmax(self.lower, lower), np.fmin(self.upper, upper)
        if np.count_nonzero(lower > upper):
            return self.given(Predicate.impossible())
        return Enclosure(
            self.forms, self.predicate, lower, upper, self.tight, self.implied and implied
        )

    def given(self, predicate: Predicate) -> Enclosure:
        """Return the part where these constraints hold too."""
        return Enclosure(
            self.forms, self.predicate & predicate, self.lower, self.upper, False, self.implied
        )

    def renamed(self) -> Enclosure:
        """Return the same set over variables of its own."""
        forms, predicate = self.forms.renamed(key := os.urandom(20)), self.predicate.renamed(key)
        return Enclosure(forms, predicate, self.lower, self.upper, self.tight, self.implied)

    def intersection(self, other: Enclosure) -> Enclosure:
        """Return the points that both sets hold, whatever variables they share."""
        other = other.renamed()
        gap = self.forms.plus(-other.forms, disjoint=True)
        equal = other.predicate & Predicate.nonpositive(gap) & Predicate.nonpositive(-gap)
        return self.given(equal).within(other.lower, other.upper)

    @np.errstate(all="ignore")
    def _cut_sides(self) -> Bools:
        """Return, as [2, n], where the upper and lower bounds cut into the forms' own range."""
        forms = self.forms
        radius = forms.spread + forms.error - SLIVER * forms.size
        return np.array((self.upper - forms.centre, forms.centre - self.lower)) < radius

    def explicit(self) -> Enclosure:
        """Return the same set with its interval also as constraints, which linear maps keep."""
        if self.implied:
            return self
        sides = zip(
            (self.forms, -self.forms), (self.upper, -self.lower), self._cut_sides(), strict=True
        )
        cuts = [
            Predicate.nonpositive(forms.take(rows) - Forms.constant(limit[rows]))
            for forms, limit, cut in sides
            if len(rows := np.flatnonzero(cut))
        ]
        return replace(self, predicate=Predicate.all([self.predicate, *cuts]), implied=True)

    def tightened(
        self,
        rows: Ints,
        solver: str = "highs",
        deadline: Deadline | None = None,
        enough: tuple[Floats, Floats] | None = None,
    ) -> Enclosure:
        """Return the set with the bounds of these rows from LPs, in order, until the deadline.

        Args:
            rows: Distinct coordinates.
            solver: The name of the LP solver.
            deadline: When to stop.
            enough: A lower and an upper bound for every coordinate, which need not be improved on.
        """
        deadline = deadline or Deadline()
        if not self.predicate.groups or self.predicate.is_impossible or deadline.passed:
            return self
        # Side 0 is a coordinate's least value, and side 1 is minus its greatest.
        least, units, sides = (
            np.array((self.lower, -self.upper)),
            rows.repeat(2),
            np.arange(2 * len(rows)) % 2,
        )
        wanted = (
            np.full(least.shape, np.inf) if enough is None else np.array((enough[0], -enough[1]))
        )
        short = least[sides, units] < wanted[sides, units]
        units, sides = units[short], sides[short]
        optimiser = Optimiser(self.forms, self.predicate, solver)
        for start in range(0, len(units), optimiser.batch):
            at = sides[start : start + optimiser.batch], units[start : start + optimiser.batch]
            least[at], _ = optimiser.minimise_all(
                at[1], np.where(at[0], -1.0, 1.0), deadline, wanted[at]
            )
            if least.max() == np.inf or deadline.passed:
                break
        return self.within(least[0], -least[1], implied=True)

    def settled(self, solver: str = "highs", deadline: Deadline | None = None) -> Enclosure:
        """Return the set with every bound from an LP, if it has constraints."""
        if self.tight or not self.predicate.groups:
            return self
        result = self.explicit().tightened(np.arange(len(self)), solver, deadline)
        if result.predicate.is_impossible:
            return result
        return replace(self, lower=result.lower, upper=result.upper, tight=True, plain=False)

    def is_empty(self, solver: str = "highs") -> bool:
        """Return True only with a proof that the set has no point."""
        if self.predicate.is_impossible:
            return True
        predicate = self.explicit().predicate
        return bool(predicate.groups) and Optimiser(self.forms, predicate, solver).lp.is_empty()

    @np.errstate(all="ignore")
    def may_contain(self, point: Floats, solver: str = "highs") -> bool:
        """Return False only with a proof that the point is outside.

        The least-squares α settles most points. Either it meets the predicate, or what it breaks
        gives a direction in which to look for a separating plane. The rest take a whole LP.
        """
        if self.predicate.is_impossible or (point < self.lower).any() or (point > self.upper).any():
            return False
        forms, offset = self.forms, point - self.forms.centre
        generators, m = forms.generators, len(forms.variables)
        if isinstance(generators, np.ndarray) and 0 < m <= len(self) and forms.size.max() < 1e100:
            variables, matrix, limit = self.predicate.over(forms.variables)
            if len(variables) == m:
                normal = generators.T @ generators
                normal.flat[:: m + 1] += UNIT * normal.trace() + TINY  # It may be singular.
                alpha = np.linalg.solve(normal, offset @ generators)
                rows = np.vstack([matrices.dense(matrix), np.diag(np.sign(alpha))])
                excess = (rows @ alpha - np.r_[limit, np.ones(m)]) / (
                    np.abs(rows).sum(axis=1) + TINY
                )
                direction = offset - generators @ alpha
                if (
                    excess.max() <= 0
                    and (np.abs(direction) <= NEAR * forms.spread + forms.error).all()
                ):
                    return True
                if excess.max() > 0:
                    direction = generators @ np.linalg.solve(normal, rows[excess.argmax()])
                height = (self + Enclosure.point(-point)).mapped(direction[None])
                if height.tightened(np.arange(1), solver).upper[0] < 0:
                    return False
        return not self.within(point, point).is_empty(solver)
