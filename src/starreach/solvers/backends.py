"""General LP solvers behind one interface, for what `solvers.simplex` does not suit.

Nothing that they return is trusted. `solvers.lp` rebuilds each bound from their multipliers.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Floats
from starreach.solvers.matrices import Matrix, sparse

#: How far a solver's point may break a row, whose coefficients sum to 1 in magnitude.
TOLERANCE = 1e-9


class SolverAnswer(NamedTuple):
    """A solver's claim. With `infeasible`, the multipliers of the rows are a Farkas ray."""

    point: Floats | None = None
    multipliers: Floats | None = None
    infeasible: bool = False


class Backend(Protocol):
    """A solver that minimises over a box, subject to the rows added so far."""

    def add_rows(self, matrix: Matrix, limit: Floats) -> bool:
        """Require matrix @ x ≤ limit. False if the solver refused, and so is of no more use."""

    def solve(self, cost: Floats, seconds: float) -> SolverAnswer:
        """Minimise cost·x, for at most this long."""


class Highs:
    """HiGHS's dual simplex method. It keeps its basis across objectives and added rows."""

    def __init__(self, lower: Floats, upper: Floats) -> None:
        with clock.paused():
            import highspy

        self._error = highspy.HighsStatus.kError
        self._status = highspy.HighsModelStatus
        self._columns = np.arange(len(lower), dtype=np.int32)
        self._highs = highs = highspy.Highs()
        options = {
            "output_flag": False,
            "solver": "simplex",
            "presolve": "off",  # it would discard the basis, and the ray
            # Variables with bounds come already scaled by them.
            "simplex_scale_strategy": 0 if np.isfinite(upper - lower).all() else 2,
            "small_matrix_value": 1e-12,
            "primal_feasibility_tolerance": TOLERANCE,
            "dual_feasibility_tolerance": TOLERANCE,
        }
        statuses = [highs.setOptionValue(name, value) for name, value in options.items()]
        self._usable = self._error not in [*statuses, highs.addVars(len(lower), lower, upper)]

    def add_rows(self, matrix: Matrix, limit: Floats) -> bool:
        if isinstance(matrix, np.ndarray):  # scipy's conversion costs more than a small LP
            i, columns = np.nonzero(matrix)
            starts, values = np.searchsorted(i, np.arange(len(limit))), matrix[i, columns]
        else:
            starts, columns, values = matrix.indptr[:-1], matrix.indices, matrix.data
        entries = (len(values), starts.astype(np.int32), columns.astype(np.int32), values)
        status = self._highs.addRows(len(limit), np.full(len(limit), -np.inf), limit, *entries)
        return self._usable and status != self._error

    def _run(self) -> bool:
        """Run HiGHS, and leave its pool of threads as the user's own models need it.

        The first run makes a pool that all models share, and HiGHS then refuses to run with any
        other size. So a pool of one is discarded again, and a user's larger pool is borrowed.
        """
        highs = self._highs
        highs.setOptionValue("threads", 1)
        if highs.run() != self._error:
            highs.resetGlobalScheduler(True)
            return True
        highs.setOptionValue("threads", 0)
        return bool(highs.run() != self._error)

    def solve(self, cost: Floats, seconds: float) -> SolverAnswer:
        highs = self._highs
        # The limit applies to the total over all runs of this object.
        limited = highs.setOptionValue("time_limit", highs.getRunTime() + seconds)
        if self._error in (limited, highs.changeColsCost(len(cost), self._columns, cost)):
            return SolverAnswer()
        if not self._run():
            return SolverAnswer()
        status = highs.getModelStatus()
        if status == self._status.kInfeasible:
            outcome, exists, ray = highs.getDualRay()
            return SolverAnswer(None, -ray if exists and outcome != self._error else None, True)
        solution = highs.getSolution()
        return SolverAnswer(
            np.array(solution.col_value) if status == self._status.kOptimal else None,
            -np.array(solution.row_dual) if solution.dual_valid else None,
        )


class Cvxpy:
    """cvxpy with Clarabel, an interior-point method that shares no code with HiGHS."""

    def __init__(self, lower: Floats, upper: Floats) -> None:
        with clock.paused():
            import cvxpy

        self._cvxpy = cvxpy
        self._x, self._cost = cvxpy.Variable(len(lower)), cvxpy.Parameter(len(lower))
        low, high = np.flatnonzero(np.isfinite(lower)), np.flatnonzero(np.isfinite(upper))
        self._box = [self._x[low] >= lower[low]] if len(low) else []
        self._box += [self._x[high] <= upper[high]] if len(high) else []
        self._rows: list[Any] = []

    def add_rows(self, matrix: Matrix, limit: Floats) -> bool:
        self._rows.append(sparse().csr_array(matrix) @ self._x <= limit)
        objective = self._cvxpy.Minimize(self._cost @ self._x)
        self._problem = self._cvxpy.Problem(objective, self._rows + self._box)
        return True

    def solve(self, cost: Floats, seconds: float) -> SolverAnswer:
        self._cost.value = cost
        try:
            with warnings.catch_warnings(action="ignore"):  # an inaccurate answer is still sound
                self._problem.solve(solver="CLARABEL", time_limit=seconds)
        except self._cvxpy.SolverError:
            return SolverAnswer()
        duals = [row.dual_value for row in self._rows]
        multipliers = None if any(dual is None for dual in duals) else np.hstack(duals)
        return SolverAnswer(
            self._x.value, multipliers, self._problem.status.startswith("infeasible")
        )


BACKENDS: dict[str, Callable[[Floats, Floats], Backend]] = {"highs": Highs, "cvxpy": Cvxpy}
