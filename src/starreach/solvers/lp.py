"""Certified lower bounds on linear programs (docs/stars.md derives them)."""

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.clock import Deadline
from starreach.base.errors import InputError
from starreach.base.rounding import TINY, down, gamma, up
from starreach.solvers.backends import BACKENDS, TOLERANCE, Backend
from starreach.solvers.matrices import Matrix, packed, scale_rows, stored

#: A matrix with more entries goes to the solver a few rows at a time, the most violated first.
EAGER_ENTRIES = 4_000
FIRST_ROWS = 16
#: A half, less room for the rounding of the residuals' sum.
MAX_RESIDUAL = 0.49


class Solution(NamedTuple):
    """`bound` is proved: +inf means that no point is feasible. `point` is only a hint."""

    bound: float
    point: Floats | None = None


class LinearProgram:
    """The polytope {x : matrix @ x ≤ limit, lower ≤ x ≤ upper}, for one objective after another.

    >>> lp = LinearProgram(np.array([[-1.0, -1.0]]), np.array([-0.5]), -np.ones(2), np.ones(2))
    >>> 0.5 - 1e-12 < lp.minimise(np.ones(2)).bound <= 0.5
    True
    """

    @np.errstate(all="ignore")
    def __init__(
        self, matrix: Matrix, limit: Floats, lower: Floats, upper: Floats, solver: str = "highs"
    ) -> None:
        if solver not in BACKENDS:
            raise InputError(f"unknown solver {solver!r}; choose from {', '.join(BACKENDS)}")
        self._matrix, self._limit, self._lower, self._upper = matrix, limit, lower, upper
        self._solver = solver
        self._reach = np.maximum(np.abs(lower), np.abs(upper))
        self._boxed = bool(np.isfinite(self._reach).all())
        # The solver sees variables and rows of size 1, since it drops small entries.
        self._unit = np.where(np.isfinite(self._reach) & (self._reach > 0), self._reach, 1.0)
        magnitudes = abs(matrix)
        self._size = np.maximum(magnitudes @ self._unit, TINY)
        if np.isnan(self._size).any() or np.isnan(limit).any() or not (lower <= upper).all():
            raise InputError("a linear program has a NaN entry, or a variable with no values")
        self._backend: Backend | None = None
        self._rows: Ints = np.empty(0, np.int64)
        self._binding = 0
        self._empty = False
        if len(limit) and self._boxed:  # one row may rule the box out, and a solver gives no ray
            least = matrix @ (lower / 2 + upper / 2) - magnitudes @ (upper / 2 - lower / 2)
            worst = np.argmax((least - limit) / self._size, keepdims=True)
            self._empty = self._certify(np.zeros(len(lower)), worst, np.ones(1)) > 0

    def _certify(self, cost: Floats, rows: Ints, multipliers: Floats) -> float:
        """For λ ≥ 0, cost·x ≥ (cost + λᵀA)·x − λ·b on the polytope (Neumaier and Shcherbina)."""
        used = multipliers > 0
        rows, weights = rows[used], multipliers[used]
        reduced = cost + weights @ self._matrix[rows]
        corner = np.where(reduced > 0, self._lower, self._upper)
        value = reduced @ corner - weights @ self._limit[rows]
        size = np.abs(cost) @ self._reach + weights @ (self._size[rows] + np.abs(self._limit[rows]))
        # A reduced cost sums the rows, and the value sums the variables and the rows again.
        error = gamma(2 * len(rows) + len(cost)) * size + TINY * (1 + self._reach.sum())
        return float(down(value - error)) if np.isfinite(value - error) else -np.inf

    def _add(self, rows: Ints) -> bool:
        if self._backend is None:
            self._backend = BACKENDS[self._solver](
                self._lower / self._unit, self._upper / self._unit
            )
        matrix = packed(scale_rows(self._matrix[rows], 1 / self._size[rows]) * self._unit)
        self._rows = np.concatenate([self._rows, rows])
        limit = np.clip(self._limit[rows] / self._size[rows], -1e18, 1e18)
        if np.isfinite(self._size[rows]).all() and self._backend.add_rows(matrix, limit):
            return True
        self._forget()
        return False

    def _forget(self) -> None:
        self._backend, self._rows = None, self._rows[:0]

    def _violated(self, point: Floats) -> Ints:
        """The rows that the solver should be given next."""
        excess = (self._matrix @ point - self._limit) / self._size
        excess[self._rows] = 0
        rows = np.flatnonzero(excess > TOLERANCE)
        if len(rows) and stored(self._matrix) <= EAGER_ENTRIES and not len(self._rows):
            return np.arange(len(excess))
        return rows[np.argsort(-excess[rows])[: max(FIRST_ROWS, len(self._rows) // 2)]]

    def _solve(self, cost: Floats, seconds: float) -> tuple[Floats | None, Floats, bool]:
        """The solver's point, multipliers and claim of infeasibility, with the scaling undone."""
        scale = max(float(np.abs(cost * self._unit).max(initial=0)), TINY)
        multipliers = np.zeros(len(self._rows))
        if self._backend is None or not np.isfinite(scale):
            return None, multipliers, False
        answer = self._backend.solve(cost * self._unit / scale, seconds)
        if answer.multipliers is not None and answer.multipliers.shape == multipliers.shape:
            multipliers = answer.multipliers * (1 if answer.infeasible else scale)
            multipliers = multipliers / self._size[self._rows]
        point = None if answer.point is None else answer.point * self._unit
        return point, multipliers, answer.infeasible

    @np.errstate(all="ignore")
    def minimise(
        self, cost: Floats, deadline: Deadline | None = None, enough: float = np.inf
    ) -> Solution:
        """A lower bound on cost·x. The search stops at the deadline, or once it passes `enough`."""
        if self._empty:
            return Solution(np.inf)
        deadline = deadline or Deadline()
        if len(self._rows) > 4 * max(self._binding, 4 * FIRST_ROWS):
            self._forget()  # rows left by earlier objectives now cost more than the basis saves
        bound = self._certify(cost, self._rows[:0], np.empty(0))
        point: Floats | None = np.where(cost > 0, self._lower, self._upper)
        warm = self._backend is not None
        while point is not None and bound <= enough and not deadline.passed:
            if not warm:
                rows = self._violated(point)
                if not len(rows) or not self._add(rows):
                    break
            warm = False
            point, multipliers, infeasible = self._solve(cost, deadline.left)
            if infeasible:
                self._empty = self._certify(np.zeros(len(cost)), self._rows, multipliers) > 0
                return Solution(np.inf if self._empty else bound)
            self._binding = int(np.count_nonzero(multipliers))
            bound = max(bound, self._certify(cost, self._rows, multipliers))
        return Solution(bound, None if point is None else np.clip(point, self._lower, self._upper))

    def is_empty(self) -> bool:
        """True only if a checked ray proves it."""
        return self.minimise(np.zeros(len(self._lower))).bound == np.inf

    @np.errstate(all="ignore")
    def multipliers(self, cost: Floats) -> Floats:
        """The solver's multipliers for all the rows, made non-negative but not checked."""
        if len(self._rows) < len(self._limit):
            self._forget()
            if not self._add(np.arange(len(self._limit))):
                return np.zeros(len(self._limit))
        result = np.zeros(len(self._limit))
        result[self._rows] = np.fmax(self._solve(cost, np.inf)[1], 0)
        return result


@np.errstate(all="ignore")
def bounding_box(matrix: Floats, limit: Floats) -> tuple[Floats, Floats] | None:
    """A proved box around {x : matrix @ x ≤ limit}, or None if the rows do not bound x.

    Multipliers with λᵀA = ±eᵢ + r give ±xᵢ ≤ λ·b + |r|·|x|. If every ‖r‖₁ ≤ ½, then ‖x‖∞ is at most
    twice the largest λ·b. Any λ ≥ 0 will do, so an empty set borrows those of a larger one.
    """
    rows, m = matrix.shape
    directions, free = np.vstack([np.eye(m), -np.eye(m)]), np.full(m, np.inf)
    for limits in (limit, np.abs(matrix).sum(axis=1)):
        lp = LinearProgram(matrix, limits, -free, free)
        weights = np.array([lp.multipliers(-d) for d in directions]).reshape(2 * m, rows)
        residual = np.abs(weights @ matrix - directions) + TINY
        residual += gamma(rows + 2) * (weights @ np.abs(matrix) + np.abs(directions))
        support = up(weights @ limit + (gamma(rows) * (weights @ np.abs(limit)) + TINY))
        if (residual.sum(axis=1) <= MAX_RESIDUAL).all() and np.isfinite(4 * support).all():
            reach = np.full(m, 2 * support.max(initial=0))
            for _ in range(4):  # each round passes a tighter |x| through the residuals
                sides = up(support + ((residual @ reach) * (1 + gamma(m)) + TINY))
                reach = np.maximum(np.abs(sides[:m]), np.abs(sides[m:]))
            return -sides[m:], sides[:m]
    return None
