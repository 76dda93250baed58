"""The constraints Cα ≤ d of a star, and bounds on affine forms under them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.clock import Deadline
from starreach.sets.forms import Forms
from starreach.sets.intervals import add_down, add_up
from starreach.sets.variables import Variables, fresh, merge
from starreach.solvers import matrices
from starreach.solvers.lp import LinearProgram, Solution
from starreach.solvers.matrices import Matrix

_IMPOSSIBLE = bytes(16)


class Rows(NamedTuple):
    """matrix @ α ≤ limit, where column j belongs to variables[j]."""

    variables: Variables
    matrix: Matrix
    limit: Floats


@dataclass(frozen=True, eq=False)
class Predicate:
    """Groups of rows. Each has an identity, so that two stars' common ancestry counts once."""

    groups: Mapping[bytes, Rows] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Rows) -> Predicate:
        return cls({os.urandom(16): rows} if len(rows.limit) else {})

    @classmethod
    def nonpositive(cls, forms: Forms) -> Predicate:
        """forms ≤ 0, for some value of their error. Rows that every α meets are left out."""
        limit = add_up(forms.error, -forms.centre)
        rows = np.flatnonzero(limit < forms.spread)
        kept = forms if len(rows) == len(forms) else forms.take(rows)
        return cls.of(Rows(kept.variables, kept.generators, limit[rows]))

    @classmethod
    def impossible(cls) -> Predicate:
        """0 ≤ −1, under an identity of its own."""
        return cls({_IMPOSSIBLE: Rows(fresh(0), np.empty((1, 0)), np.array([-1.0]))})

    @classmethod
    def all(cls, predicates: Iterable[Predicate]) -> Predicate:
        return cls({name: rows for each in predicates for name, rows in each.groups.items()})

    @property
    def is_impossible(self) -> bool:
        """Whether it is already known, without an LP, that no α meets it."""
        return _IMPOSSIBLE in self.groups

    def __and__(self, other: Predicate) -> Predicate:
        return Predicate.all((self, other))

    def __len__(self) -> int:
        return sum(len(rows.limit) for rows in self.groups.values())

    @property
    def entries(self) -> int:
        return sum(matrices.stored(rows.matrix) for rows in self.groups.values())

    def over(self, first: Variables) -> Rows:
        """All the rows as one matrix, whose columns begin with these variables."""
        groups = list(self.groups.values())
        variables, places = merge([first, *(rows.variables for rows in groups)])
        tops = np.cumsum([0, *(len(rows.limit) for rows in groups)])
        blocks = list(zip(tops[:-1], places[1:], (rows.matrix for rows in groups), strict=True))
        matrix = matrices.assemble((int(tops[-1]), len(variables)), blocks)
        return Rows(variables, matrix, np.concatenate([[], *(rows.limit for rows in groups)]))


class Optimiser:
    """One warm LP that bounds the rows of `forms` under a predicate."""

    def __init__(self, forms: Forms, predicate: Predicate, solver: str = "highs") -> None:
        self.forms = forms
        self.variables, matrix, limit = predicate.over(forms.variables)
        ones = np.ones(len(self.variables))
        self.lp = LinearProgram(matrix, limit, -ones, ones, solver)

    def minimise(
        self, row: int, sign: float = 1.0, deadline: Deadline | None = None, enough: float = np.inf
    ) -> Solution:
        """A lower bound on sign·forms[row], for a sign of ±1; +inf if the predicate is empty."""
        forms, cost = self.forms, np.zeros(len(self.variables))
        cost[: len(forms.variables)] = sign * matrices.dense(forms.generators[row : row + 1])[0]
        offset = add_down(sign * forms.centre[row], -forms.error[row])
        bound, point = self.lp.minimise(cost, deadline, enough - float(offset))
        if bound < np.inf:
            bound = float(add_down(offset, np.array(bound)))
        return Solution(bound, point)
