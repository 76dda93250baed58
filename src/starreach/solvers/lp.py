"""Certified lower bounds on linear programs, which docs/star-methods.md derives.

A solver only suggests multipliers. The bound is computed from them and from the original rows, with
its rounding (Neumaier and Shcherbina, "Safe bounds in linear and mixed-integer linear programming",
Mathematical Programming 2004). Dense programs go to `solvers.simplex`. Sparse ones, and any on
which that method fails, go to a warm model of HiGHS.
"""

from __future__ import annotations

from functools import cache
from types import ModuleType
from typing import NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Floats, Ints
from starreach.base.clock import Deadline
from starreach.base.errors import InputError
from starreach.base.rounding import TINY, down, gamma, up
from starreach.solvers.backends import BACKENDS, TOLERANCE, Backend
from starreach.solvers.matrices import Matrix, packed, scale_rows, sparse, stored

#: A matrix with more entries goes to a backend a few rows at a time, the most violated first.
EAGER_ENTRIES = 4_000
FIRST_ROWS = 16
#: The multiplications that the compiled simplex method is taken to do in a second.
WORK_PER_SECOND = 2e9
#: A certificate this far under the compiled method's optimum, relative to the cost, is a failure.
MAX_GAP = 1e-8
#: A half, less room for the rounding of the residuals' sum.
MAX_RESIDUAL = 0.49
#: With more variables, `bounding_box` takes the bounds that the rows state, and solves no LP.
MAX_TIGHTENED = 32


class Solution(NamedTuple):
    """`bound` is proved, and +inf means that no point is feasible. `point` is only a hint."""

    bound: float
    point: Floats | None = None

    @classmethod
    def of(cls, bounds: Floats, points: Floats) -> Solution:
        """Unpack what `minimise_all` gives for a single objective."""
        found = bounds[0] < np.inf and not np.isnan(points).any()
        return cls(float(bounds[0]), points[0] if found else None)


@cache
def _simplex() -> ModuleType:
    """The compiled solver, which loads numba. A star with no constraints never needs it."""
    with clock.paused():
        from starreach.solvers import simplex

    return simplex


class LinearProgram:
    """The polytope {x : matrix @ x ≤ limit, lower ≤ x ≤ upper}, for one objective after another.

    Example:
        >>> lp = LinearProgram(np.array([[-1.0, -1.0]]), np.array([-0.5]), -np.ones(2), np.ones(2))
        >>> 0.5 - 1e-11 < lp.minimise(np.ones(2)).bound <= 0.5
        True
    """

    #: The warm backend, the rows that it has been given, and how many of them were last binding.
    _backend: Backend | None = None
    _rows: Ints = np.empty(0, np.int64)
    _binding = 0
    _empty = False

    def __init__(
        self, matrix: Matrix, limit: Floats, lower: Floats, upper: Floats, solver: str = "highs"
    ) -> None:
        if solver not in BACKENDS:
            raise InputError(f"unknown solver {solver!r}; choose from {', '.join(BACKENDS)}")
        self._matrix, self._limit, self._lower, self._upper = matrix, limit, lower, upper
        self._solver = solver
        self._extent = np.maximum(np.abs(lower), np.abs(upper))
        self._underflow = TINY * (1 + float(self._extent.sum()))
        self._boxed = self._underflow < np.inf
        # A backend sees variables and rows of size 1, since it drops small entries.
        self._unit = np.where(np.isfinite(self._extent) & (self._extent > 0), self._extent, 1.0)
        with np.errstate(all="ignore"):
            self._size = np.maximum(abs(matrix) @ self._unit, TINY)
            if np.isnan(self._size + np.abs(limit)).any() or not (lower <= upper).all():
                raise InputError("a linear program has a NaN entry, or a variable with no values")
        self._compiled = (
            solver == "highs"
            and self._boxed
            and isinstance(matrix, np.ndarray)
            and bool((lower < upper).all())
        )

    def with_row(self, row: Floats, limit: float) -> LinearProgram:
        """Return the part of the polytope where row @ x ≤ limit.

        It takes over the warm backend, so that one model serves a whole branch of a search.
        """
        child = object.__new__(LinearProgram)
        vars(child).update(vars(self))
        if isinstance(self._matrix, np.ndarray):
            child._matrix = np.concatenate((self._matrix, row[None]))
        else:
            child._matrix = sparse().vstack([self._matrix, sparse().csr_array(row[None])], "csr")
        child._limit = np.concatenate((self._limit, (limit,)))
        child._size = np.concatenate((self._size, (max(float(np.abs(row) @ self._unit), TINY),)))
        self._forget()
        return child

    def _certify(self, costs: Floats, rows: Ints | slice, multipliers: Floats) -> Floats:
        """Bound each cost by weak duality: for λ ≥ 0, cost·x ≥ (cost + λᵀA)·x − λ·b.

        Args:
            costs: The objectives, [q, n].
            rows: Which k rows have multipliers.
            multipliers: Any numbers, [q, k]. Those that are not above 0 count as 0.
        """
        weights, limit = np.fmax(multipliers, 0.0), self._limit[rows]
        reduced = costs + weights @ self._matrix[rows]
        least = np.minimum(reduced * self._lower, reduced * self._upper)
        value = least.sum(axis=1) - weights @ limit
        size = np.abs(costs) @ self._extent + weights @ (self._size[rows] + np.abs(limit))
        # A reduced cost sums the rows, and the value sums the variables and the rows again.
        error = gamma(2 * len(limit) + costs.shape[1]) * size + self._underflow
        return np.where(np.isfinite(value - error), down(value - error), -np.inf)

    def _proves_empty(self, rows: Ints | slice, ray: Floats) -> bool:
        """Check a Farkas ray: the polytope is empty if it bounds the cost 0 above 0."""
        self._empty |= bool(self._certify(np.zeros((1, len(self._lower))), rows, ray[None])[0] > 0)
        return self._empty

    @np.errstate(all="ignore")
    def minimise_all(
        self,
        costs: Floats,
        deadline: Deadline | None = None,
        enough: Floats | None = None,
        *,
        sides_only: bool = False,
    ) -> tuple[Floats, Floats]:
        """Bound several objectives from below, in order, as far as time allows.

        Args:
            costs: The objectives, [q, n].
            deadline: When to stop. An objective that is not reached gets the box's bound.
            enough: For each objective, a bound that need not be improved on, [q].
            sides_only: Whether it only matters if an objective can fall under `enough`. No LP is
                then solved for one that does so at a point which is already known.

        Returns:
            The proved bounds, [q], which are all +inf if the polytope is proved empty. Then the
            optimal points, [q, n], with NaN where there is none.
        """
        count, deadline = len(costs), deadline or Deadline()
        enough = np.full(count, np.inf) if enough is None else enough
        if self._compiled:
            bounds, points, failed = self._by_simplex(costs, deadline, enough, sides_only)
        else:
            bounds = self._certify(costs, slice(0), np.empty((count, 0)))
            points, failed = np.full(costs.shape, np.nan), np.arange(count)
        for k in failed:
            if not (self._empty or (sides_only and (points @ costs[k] < enough[k]).any())):
                bounds[k], point = self._by_backend(costs[k], bounds[k], deadline, enough[k])
                points[k] = np.nan if point is None else np.clip(point, self._lower, self._upper)
        if self._empty:
            bounds[:], points[:] = np.inf, np.nan
        return bounds, points

    def minimise(
        self, cost: Floats, deadline: Deadline | None = None, enough: float = np.inf
    ) -> Solution:
        """Bound one objective from below, as `minimise_all` does."""
        return Solution.of(*self.minimise_all(cost[None], deadline, np.array([enough], float)))

    def is_empty(self) -> bool:
        """Return True only if a checked ray proves that no point is feasible."""
        return self.minimise(np.zeros(len(self._lower))).bound == np.inf

    def _by_simplex(
        self, costs: Floats, deadline: Deadline, enough: Floats, sides_only: bool
    ) -> tuple[Floats, Floats, Ints]:
        """Return the compiled method's bounds and points, and the objectives on which it failed."""
        simplex, count, done = _simplex(), len(costs), 0
        multipliers, points = np.zeros((count, len(self._limit))), np.zeros(costs.shape)
        status = np.zeros(count, np.int64)
        given = self._matrix, self._limit, self._lower, self._upper, costs, enough
        arrays = [np.require(array, np.float64, ("C", "W")) for array in given]
        while done < count and (left := deadline.left) > 0:
            budget = left * WORK_PER_SECOND
            done = simplex.solve(*arrays, sides_only, done, budget, multipliers, points, status)
        bounds = self._certify(costs, slice(None), multipliers)
        points[status != simplex.OPTIMAL] = np.nan
        gaps = (costs * points).sum(axis=1) - bounds
        failed = (status > simplex.OPTIMAL) | (
            gaps > MAX_GAP * (np.abs(costs) @ self._extent) + TINY
        )
        for k in (failures := failed.nonzero()[0]):
            self._proves_empty(slice(None), multipliers[k])
            bounds[k] = self._certify(costs[k, None], slice(0), np.empty((1, 0)))[0]
        return bounds, points, failures

    def _by_backend(
        self, cost: Floats, bound: float, deadline: Deadline, enough: float
    ) -> Solution:
        """Improve on a bound with the backend, which is given the violated rows bit by bit."""
        if len(self._rows) > 4 * max(self._binding, 4 * FIRST_ROWS):
            self._forget()  # Rows left by earlier objectives now cost more than the basis saves.
        point: Floats | None = np.where(cost > 0, self._lower, self._upper)
        warm = self._backend is not None
        while point is not None and bound <= enough and not deadline.passed:
            if not warm:
                rows = self._violated(point)
                if not len(rows) or self._rules_out_box(rows) or not self._add(rows):
                    break
            warm = False
            point, multipliers, infeasible = self._solve(cost, deadline.left)
            if infeasible:
                self._proves_empty(self._rows, multipliers)
                return Solution(bound)
            self._binding = int(np.count_nonzero(multipliers))
            bound = max(bound, self._certify(cost[None], self._rows, multipliers[None])[0])
        return Solution(bound, point)

    def _rules_out_box(self, rows: Ints) -> bool:
        """Check whether one of these rows alone leaves no point. A backend gives no ray then."""
        matrix, lower, upper = self._matrix[rows], self._lower / 2, self._upper / 2
        least = matrix @ (lower + upper) - abs(matrix) @ (upper - lower)
        worst = np.argmax((least - self._limit[rows]) / self._size[rows], keepdims=True)
        return self._proves_empty(rows[worst], np.ones(1))

    def _add(self, rows: Ints) -> bool:
        """Give the backend these rows, scaled. Return False if it refuses them."""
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
        """Return the rows that the backend should be given next."""
        excess = (self._matrix @ point - self._limit) / self._size
        excess[self._rows] = 0
        rows = np.flatnonzero(excess > TOLERANCE)
        if len(rows) and stored(self._matrix) <= EAGER_ENTRIES and not len(self._rows):
            return np.arange(len(excess))
        return rows[np.argsort(-excess[rows])[: max(FIRST_ROWS, len(self._rows) // 2)]]

    def _solve(self, cost: Floats, seconds: float) -> tuple[Floats | None, Floats, bool]:
        """Return the backend's point, multipliers and claim of infeasibility, unscaled."""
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
    def multipliers(self, cost: Floats) -> Floats:
        """Return the backend's multipliers for all the rows, non-negative but unchecked."""
        if len(self._rows) < len(self._limit):
            self._forget()
            if not self._add(np.arange(len(self._limit))):
                return np.zeros(len(self._limit))
        result = np.zeros(len(self._limit))
        result[self._rows] = np.fmax(self._solve(cost, np.inf)[1], 0)
        return result


def _stated_box(matrix: Floats, limit: Floats) -> tuple[Floats, Floats] | None:
    """Return the box that the rows with one entry state, or None if they leave a side open."""
    rows = np.flatnonzero(np.count_nonzero(matrix, axis=1) == 1)
    columns = np.abs(matrix[rows]).argmax(axis=1)
    entries, sides = matrix[rows, columns], np.full((2, matrix.shape[1]), np.inf)
    np.minimum.at(sides, ((entries > 0).astype(int), columns), up(limit[rows] / np.abs(entries)))
    return (-sides[0], sides[1]) if np.isfinite(sides).all() else None


@np.errstate(all="ignore")
def bounding_box(matrix: Floats, limit: Floats) -> tuple[Floats, Floats] | None:
    """Return a proved box around {x : matrix @ x ≤ limit}, or None if it is unbounded.

    Multipliers with λᵀA = ±eᵢ + r give ±xᵢ ≤ λ·b + |r|·|x|. If every ‖r‖₁ ≤ ½, then ‖x‖∞ is at most
    twice the largest λ·b. Any λ ≥ 0 will do, so an empty set borrows those of a larger one.
    """
    rows, m = matrix.shape
    if m > MAX_TIGHTENED and (box := _stated_box(matrix, limit)) is not None:
        return box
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
