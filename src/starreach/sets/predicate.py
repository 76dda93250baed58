"""The constraints Cα ≤ d of a star, and proved bounds on affine forms under them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.clock import Deadline
from starreach.sets.forms import NO_VARIABLES, Forms, Variables, merge, renamed
from starreach.sets.intervals import add_down, add_up
from starreach.solvers import matrices
from starreach.solvers.lp import LinearProgram, Solution
from starreach.solvers.matrices import Matrix

_IMPOSSIBLE = bytes(16)
#: One batch of objectives holds about this many costs and multipliers.
BATCH_ENTRIES = 2**18


class Constraints(NamedTuple):
    """The rows matrix @ α ≤ limit, where column j belongs to variables[j]."""

    variables: Variables
    matrix: Matrix
    limit: Floats


@dataclass(frozen=True, eq=False)
class Predicate:
    """Groups of constraints. Each has an identity, so two stars' common ancestry counts once."""

    groups: Mapping[bytes, Constraints] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Constraints) -> Predicate:
        return cls({os.urandom(16): rows} if len(rows.limit) else {})

    @classmethod
    def nonpositive(cls, forms: Forms) -> Predicate:
        """Require forms ≤ 0 for some value of their error. Rows that all α meet are left out."""
        limit = add_up(forms.error, -forms.centre)
        rows = np.flatnonzero(limit < forms.spread)
        kept = forms if len(rows) == len(forms) else forms.take(rows)
        return cls.of(Constraints(kept.variables, kept.generators, limit[rows]))

    @classmethod
    def impossible(cls) -> Predicate:
        """Return 0 ≤ −1, under an identity of its own."""
        return cls({_IMPOSSIBLE: Constraints(NO_VARIABLES, np.empty((1, 0)), np.array([-1.0]))})

    @classmethod
    def all(cls, predicates: Iterable[Predicate]) -> Predicate:
        return cls({name: rows for each in predicates for name, rows in each.groups.items()})

    @property
    def is_impossible(self) -> bool:
        """Whether it is already known, without an LP, that no α meets it."""
        return _IMPOSSIBLE in self.groups

    def __and__(self, other: Predicate) -> Predicate:
        return Predicate({**self.groups, **other.groups}) if other.groups else self

    def __len__(self) -> int:
        return sum(len(rows.limit) for rows in self.groups.values())

    @property
    def entries(self) -> int:
        """How many numbers the constraints hold."""
        return sum(matrices.stored(rows.matrix) for rows in self.groups.values())

    def renamed(self, key: bytes) -> Predicate:
        """Return the same constraints on the variables that `forms.renamed` gives for this key."""
        if self.is_impossible:
            return Predicate.impossible()
        return Predicate(
            {
                os.urandom(16): Constraints(renamed(rows.variables, key), rows.matrix, rows.limit)
                for rows in self.groups.values()
            }
        )

    def over(self, first: Variables) -> Constraints:
        """Return all the rows as one matrix, whose columns begin with these variables."""
        groups, names = list(self.groups.values()), first.tobytes()
        limit = np.concatenate([np.empty(0), *(rows.limit for rows in groups)])
        blocks = [rows.matrix for rows in groups if isinstance(rows.matrix, np.ndarray)]
        if (
            0
            < len(blocks)
            == sum(rows.variables.tobytes() == names for rows in groups)
            == len(groups)
        ):
            return Constraints(first, np.concatenate(blocks), limit)
        variables, places = merge([first, *(rows.variables for rows in groups)])
        tops = np.cumsum([0, *(len(rows.limit) for rows in groups)])
        parts = list(zip(tops[:-1], places[1:], (rows.matrix for rows in groups), strict=True))
        return Constraints(variables, matrices.assemble((len(limit), len(variables)), parts), limit)


class Optimiser:
    """One warm linear program that bounds the rows of `forms` under a predicate."""

    def __init__(self, forms: Forms, predicate: Predicate, solver: str = "highs") -> None:
        self.forms = forms
        self.variables, matrix, limit = predicate.over(forms.variables)
        ones = np.ones(len(self.variables))
        self.lp = LinearProgram(matrix, limit, -ones, ones, solver)
        #: How many objectives to pass to `minimise_all` at a time.
        self.batch = max(BATCH_ENTRIES // (len(ones) + len(limit) + 1), 2)

    def objectives(self, rows: Ints, signs: Floats) -> tuple[Floats, Floats]:
        """Return costs [q, n] and offsets [q] with signs·forms[rows] ≥ offsets + costs @ α."""
        forms = self.forms
        costs = matrices.dense(forms.generators[rows]) * signs[:, None]
        if extra := len(self.variables) - len(forms.variables):
            costs = np.concatenate((costs, np.zeros((len(rows), extra))), axis=1)
        return costs, add_down(signs * forms.centre[rows], -forms.error[rows])

    @np.errstate(all="ignore")
    def minimise_all(
        self,
        rows: Ints,
        signs: Floats,
        deadline: Deadline | None = None,
        enough: Floats | None = None,
    ) -> tuple[Floats, Floats]:
        """Bound each signs[k]·forms[rows[k]] from below, as `LinearProgram.minimise_all` does."""
        costs, offsets = self.objectives(rows, signs)
        bounds, points = self.lp.minimise_all(
            costs, deadline, None if enough is None else enough - offsets
        )
        return np.where(bounds < np.inf, add_down(offsets, bounds), np.inf), points

    def minimise(self, row: int, deadline: Deadline, enough: float = np.inf) -> Solution:
        """Bound one row from below. The bound is +inf if the predicate is proved empty."""
        bounds, points = self.minimise_all(
            np.array([row]), np.ones(1), deadline, np.array([enough])
        )
        return Solution.of(bounds, points)
