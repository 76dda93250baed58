"""A star without a shape or checks on its arguments: what engines compute with."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.clock import Deadline
from starreach.base.errors import InputError
from starreach.sets import intervals
from starreach.sets.forms import Forms
from starreach.sets.intervals import add_down, add_up
from starreach.sets.predicate import Optimiser, Predicate
from starreach.sets.variables import fresh
from starreach.solvers.lp import LinearProgram, bounding_box
from starreach.solvers.matrices import Matrix


@dataclass(frozen=True, eq=False)
class Enclosure:
    """{forms(α) : predicate(α)} ∩ [lower, upper]. Build one with `of`.

    `lower` and `upper` are never looser than the forms' closed-form bounds. `tight` says that LPs
    have had their turn on them, so `settled` runs none.
    """

    forms: Forms
    predicate: Predicate
    lower: Floats
    upper: Floats
    tight: bool = False

    @classmethod
    def of(
        cls,
        forms: Forms,
        predicate: Predicate,
        lower: Floats | float = -np.inf,
        upper: Floats | float = np.inf,
        tight: bool = False,
    ) -> Enclosure:
        """Overflow is allowed: a NaN bound, or a row of forms that is not finite, says nothing."""
        forms = forms.checked()
        low, high = forms.bounds()
        lower, upper = np.fmax(low, lower), np.fmin(high, upper)
        if (lower > upper).any():
            return cls(forms, predicate & Predicate.impossible(), low, high)
        return cls(forms, predicate, lower, upper, tight)

    @classmethod
    def point(cls, x: Floats) -> Enclosure:
        return cls(Forms.constant(x), Predicate(), x, x)

    @classmethod
    def box(cls, lower: Floats, upper: Floats) -> Enclosure:
        return cls.of(Forms.box(lower, upper), Predicate(), lower, upper)

    @classmethod
    def polytope(cls, matrix: Floats, limit: Floats) -> Enclosure:
        """{x : matrix @ x ≤ limit}, rescaled outward so that its variables lie in [−1, 1]."""
        if (box := bounding_box(matrix, limit)) is None:
            raise InputError("Cα ≤ d does not bound α; give each variable bounds of its own")
        whole = cls.box(np.minimum(*box), np.maximum(*box))
        return whole.given(
            Predicate.nonpositive(whole.forms.mapped(matrix) - Forms.constant(limit))
        )

    @classmethod
    def stack(cls, parts: Sequence[Enclosure]) -> Enclosure:
        if len(parts) == 1:
            return parts[0]
        return cls(
            Forms.stack([part.forms for part in parts]),
            Predicate.all(part.predicate for part in parts),
            np.concatenate([part.lower for part in parts]),
            np.concatenate([part.upper for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.forms)

    def take(self, rows: Ints) -> Enclosure:
        if np.array_equal(rows, np.arange(len(self))):
            return self
        forms = self.forms.take(rows)
        return Enclosure(forms, self.predicate, self.lower[rows], self.upper[rows], self.tight)

    def __neg__(self) -> Enclosure:
        return Enclosure(-self.forms, self.predicate, -self.upper, -self.lower, self.tight)

    def __add__(self, other: Enclosure) -> Enclosure:
        lower, upper = add_down(self.lower, other.lower), add_up(self.upper, other.upper)
        return self.of(self.forms + other.forms, self.predicate & other.predicate, lower, upper)

    def mapped(self, weight: Matrix) -> Enclosure:
        """weight @ self, where a 1-D weight is a diagonal."""
        lower, upper = intervals.mapped(weight, self.lower, self.upper)
        return self.of(self.forms.mapped(weight), self.predicate, lower, upper)

    def widened(self, slack: Floats) -> Enclosure:
        """Every point within `slack` of this set."""
        lower, upper = add_down(self.lower, -slack), add_up(self.upper, slack)
        return self.of(self.forms.widened(slack), self.predicate, lower, upper)

    def within(self, lower: Floats, upper: Floats) -> Enclosure:
        lower, upper = np.fmax(self.lower, lower), np.fmin(self.upper, upper)
        return self.of(self.forms, self.predicate, lower, upper, self.tight)

    def given(self, predicate: Predicate) -> Enclosure:
        return replace(self, predicate=self.predicate & predicate, tight=False)

    def renamed(self) -> Enclosure:
        """The same set over variables of its own."""
        rows = self.predicate.over(self.forms.variables)
        variables = fresh(len(rows.variables))
        forms = replace(self.forms, variables=variables[: len(self.forms.variables)])
        return replace(
            self, forms=forms, predicate=Predicate.of(rows._replace(variables=variables))
        )

    @np.errstate(all="ignore")
    def explicit(self) -> Enclosure:
        """The same set, with the interval's cuts also as constraints, which linear maps keep."""
        cuts = []
        for forms, limit in ((self.forms, self.upper), (-self.forms, -self.lower)):
            rounding = 1e-12 * (np.abs(forms.centre) + forms.spread) + forms.error
            rows = np.flatnonzero(limit < forms.centre + forms.spread - rounding)
            if len(rows):
                cuts.append(Predicate.nonpositive(forms.take(rows) - Forms.constant(limit[rows])))
        return replace(self, predicate=Predicate.all([self.predicate, *cuts]))

    def tightened(
        self, rows: Iterable[int], solver: str = "highs", deadline: Deadline | None = None
    ) -> Enclosure:
        """With the bounds of these rows from LPs, in this order, until the deadline."""
        deadline = deadline or Deadline()
        if not self.predicate.groups or self.predicate.is_impossible or deadline.passed:
            return self
        optimiser = Optimiser(self.forms, self.predicate, solver)
        lower, upper = self.lower.copy(), self.upper.copy()
        for row in rows:
            lower[row] = max(lower[row], optimiser.minimise(row, 1.0, deadline).bound)
            upper[row] = min(upper[row], -optimiser.minimise(row, -1.0, deadline).bound)
            if lower[row] > upper[row] or deadline.passed:
                break
        return self.within(lower, upper)

    def settled(self, solver: str = "highs", deadline: Deadline | None = None) -> Enclosure:
        """With every bound from an LP, if there are constraints."""
        if self.tight or not self.predicate.groups:
            return self
        result = self.explicit().tightened(range(len(self)), solver, deadline)
        if result.predicate.is_impossible:
            return result
        return replace(result, predicate=self.predicate, tight=True)

    def is_empty(self, solver: str = "highs") -> bool:
        if self.predicate.is_impossible:
            return True
        variables, matrix, limit = self.explicit().predicate.over(fresh(0))
        ones = np.ones(len(variables))
        return LinearProgram(matrix, limit, -ones, ones, solver).is_empty()
