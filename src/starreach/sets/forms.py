"""Affine forms in predicate variables, with their rounding error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.rounding import UNIT, gamma, up
from starreach.sets import intervals
from starreach.sets.intervals import add_down, add_up
from starreach.sets.variables import Variables, fresh, merge
from starreach.solvers import matrices
from starreach.solvers.matrices import Matrix


@dataclass(frozen=True, eq=False)
class Forms:
    """The vector centre + generators @ α + e, where α ∈ [−1, 1]ᵐ and |e| ≤ error.

    Column j of `generators` belongs to `variables[j]`. The matrix is a numpy array, or a CSR array
    where it is large and mostly zero, as a box's diagonal is. `error` has no identity, so it never
    cancels; it is infinite in a row about which nothing is known. Every operation returns forms
    that hold the exact result for the same α.
    """

    centre: Floats
    variables: Variables
    generators: Matrix
    error: Floats

    @classmethod
    def constant(cls, centre: Floats, error: Floats | None = None) -> Forms:
        n = len(centre)
        return cls(centre, fresh(0), np.empty((n, 0)), np.zeros(n) if error is None else error)

    @classmethod
    def box(cls, lower: Floats, upper: Floats) -> Forms:
        """A box, with a fresh variable for each side that is neither a point nor unbounded."""
        forms = cls.constant(*intervals.midpoint_radius(lower, upper))
        return forms.named(np.flatnonzero((forms.error > 0) & np.isfinite(forms.error)))

    @classmethod
    def stack(cls, parts: Sequence[Forms]) -> Forms:
        if len(parts) == 1:
            return parts[0]
        variables, places = merge([part.variables for part in parts])
        tops = np.cumsum([0, *map(len, parts)])
        blocks = list(zip(tops[:-1], places, (part.generators for part in parts), strict=True))
        return cls(
            np.concatenate([part.centre for part in parts]),
            variables,
            matrices.assemble((int(tops[-1]), len(variables)), blocks),
            np.concatenate([part.error for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.centre)

    @cached_property
    def spread(self) -> Floats:
        """An upper bound on Σⱼ |generators[i, j]|."""
        with np.errstate(all="ignore"):
            return matrices.row_sizes(self.generators) * (1 + gamma(len(self.variables)))

    def bounds(self) -> tuple[Floats, Floats]:
        """Over the whole cube of α."""
        radius = add_up(self.spread, self.error)
        return add_down(self.centre, -radius), add_up(self.centre, radius)

    def checked(self) -> Forms:
        """The same forms, with each row that overflowed made 0 ± inf."""
        good = np.isfinite(self.centre) & np.isfinite(self.spread) & np.isfinite(self.error)
        if good.all():
            return self
        rows = np.flatnonzero(good)
        back = matrices.diagonal(np.ones(len(rows)), rows, len(self))  # exact: it only moves rows
        generators = matrices.packed(back @ self.generators[rows])
        centre, error = np.where(good, self.centre, 0.0), np.where(good, self.error, np.inf)
        return Forms(centre, self.variables, generators, error)

    def widened(self, error: Floats) -> Forms:
        result = replace(self, error=add_up(self.error, error))
        result.__dict__["spread"] = self.spread
        return result

    def named(self, rows: Ints) -> Forms:
        """The same set, with the error of these rows as fresh variables, which can cancel later."""
        if not len(rows):
            return self
        m, k = len(self.variables), len(rows)
        new = matrices.diagonal(self.error[rows], rows, len(self))
        blocks = [(0, np.arange(m), self.generators), (0, m + np.arange(k), new)]
        error = self.error.copy()
        error[rows] = 0.0
        variables = np.concatenate([self.variables, fresh(k)])
        return Forms(self.centre, variables, matrices.assemble((len(self), m + k), blocks), error)

    def reduced(self, limit: int) -> Forms:
        """At most `limit` variables: the smallest generators become error."""
        if len(self.variables) <= limit:
            return self
        order = np.argsort(-matrices.row_sizes(self.generators.T), kind="stable")
        kept, folded = np.sort(order[:limit]), order[limit:]
        lost = replace(
            self, variables=self.variables[folded], generators=self.generators[:, folded]
        )
        error = add_up(self.error, lost.spread)
        return Forms(self.centre, self.variables[kept], self.generators[:, kept], error)

    def take(self, rows: Ints) -> Forms:
        """These rows, without the variables that none of them has."""
        generators, variables = self.generators[rows], self.variables
        if isinstance(generators, np.ndarray):
            used = np.flatnonzero(generators.any(axis=0))
        else:
            used = np.unique(generators.indices)
        if len(used) < len(variables):
            generators, variables = generators[:, used], variables[used]
        return Forms(self.centre[rows], variables, matrices.packed(generators), self.error[rows])

    def __neg__(self) -> Forms:
        return Forms(-self.centre, self.variables, -self.generators, self.error)

    @np.errstate(all="ignore")
    def __add__(self, other: Forms) -> Forms:
        variables, places = merge([self.variables, other.variables])
        centre, error = self.centre + other.centre, add_up(self.error, other.error)
        if len(other.variables):
            blocks = [(0, places[0], self.generators), (0, places[1], other.generators)]
            generators = matrices.assemble((len(self), len(variables)), blocks)
        else:
            generators = self.generators
        total = Forms(centre, variables, generators, error)
        # A sum is off by at most UNIT times its own size, and is exact where that underflows.
        return total.widened(4 * UNIT * (np.abs(centre) + total.spread)).checked()

    def __sub__(self, other: Forms) -> Forms:
        return self + -other

    @np.errstate(all="ignore")
    def mapped(self, weight: Matrix) -> Forms:
        """weight @ self, where a 1-D weight is a diagonal."""
        if weight.ndim == 1:
            generators = matrices.scale_rows(self.generators, weight)
        else:
            generators = matrices.packed(weight @ self.generators)
        rounding = gamma(intervals.terms(weight)) * (np.abs(self.centre) + self.spread)
        error = intervals.magnified(weight, up(self.error + rounding))
        centre = intervals.times(weight, self.centre)
        return Forms(centre, self.variables, generators, error).checked()
