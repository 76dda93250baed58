from fractions import Fraction
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from scipy.sparse import csr_array

from starreach.base.clock import Deadline
from starreach.base.errors import InputError
from starreach.solvers import backends, simplex
from starreach.solvers.backends import SolverAnswer as Answer
from starreach.solvers.lp import LinearProgram, bounding_box

SOLVERS = ["highs", "cvxpy"]


def cube(matrix, limit, solver="highs"):
    ones = np.ones(matrix.shape[1])
    return LinearProgram(matrix, np.asarray(limit, float), -ones, ones, solver)


def exact_minimum(matrix, limit, cost):
    """Over the vertices of a polygon in the unit square, in rationals. None if it is empty."""
    rows = [[*map(Fraction, (*row, d))] for row, d in zip(matrix, limit, strict=True)]
    rows += [[Fraction(v) for v in row] for row in ([1, 0, 1], [-1, 0, 1], [0, 1, 1], [0, -1, 1])]
    values = []
    for (a, b, e), (c, d, f) in combinations(rows, 2):
        if det := a * d - b * c:
            x, y = (e * d - b * f) / det, (a * f - e * c) / det
            if all(p * x + q * y <= r for p, q, r in rows):
                values.append(Fraction(cost[0]) * x + Fraction(cost[1]) * y)
    return min(values, default=None)


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.sampled_from([0, 3, 12, 150]))
def test_bounds_are_under_the_exact_minimum_at_any_scale(seed, decades):
    rng = np.random.default_rng(seed)
    scales = 10.0 ** rng.integers(-decades, decades + 1, (5, 1))
    matrix = rng.normal(size=(5, 2)) * scales * 10.0 ** rng.integers(-min(decades, 12), 1, (5, 2))
    limit = rng.normal(0.5, 0.5, 5) * np.abs(matrix).sum(axis=1)
    lp = cube(matrix, limit)
    for cost in rng.normal(size=(3, 2)) * scales[:3]:
        truth, bound = exact_minimum(matrix, limit, cost), lp.minimise(cost).bound
        if truth is None:
            assert bound == np.inf
        else:
            assert float(truth) - 1e-7 * np.abs(cost).sum() <= bound <= truth


@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_rows_added_lazily_and_a_warm_model_agree_with_cvxpy(form):
    import cvxpy as cp

    rng = np.random.default_rng(0)
    matrix, limit = rng.normal(size=(400, 30)), rng.uniform(1, 3, 400)
    lps, x = [cube(form(matrix), limit, solver) for solver in SOLVERS], cp.Variable(30)
    for cost in rng.normal(size=(3, 30)):
        problem = cp.Problem(cp.Minimize(cost @ x), [matrix @ x <= limit, cp.abs(x) <= 1])
        truth = problem.solve(solver="CLARABEL")
        assert [lp.minimise(cost).bound for lp in lps] == pytest.approx([truth] * 2, abs=1e-5)


@pytest.mark.parametrize("solver", SOLVERS)
def test_emptiness(solver):
    rows = np.array([[1.0, 1.0], [-1.0, -1.0]])
    assert cube(rows, [0.2, -0.3], solver).is_empty()
    assert not cube(rows, [0.3, -0.3], solver).is_empty()
    assert cube(np.zeros((1, 2)), [-1.0], solver).is_empty()


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_tiny_coefficient_is_not_dropped(solver):
    reach = np.array([1.0, 1e10])
    lp = LinearProgram(np.array([[1.0, -1e-10]]), np.array([-1.5]), -reach, reach, solver)
    assert not lp.is_empty()
    assert lp.minimise(np.array([0.0, 1.0])).bound == pytest.approx(5e9, rel=1e-6)


def test_a_huge_row_is_not_lost():
    assert cube(np.array([[-1e18, -1e18]]), [-1e18]).minimise(np.ones(2)).bound == pytest.approx(1)


@pytest.mark.parametrize(
    "answer",
    [
        Answer(None, None, True),
        Answer(None, np.array([5.0]), True),
        Answer(None, np.array([-5.0]), True),
        Answer(None, np.array([np.nan]), True),
        Answer(np.ones(2), np.array([np.inf])),
        Answer(np.ones(2), np.array([1e9])),
        Answer(np.ones(2), np.array([-3.0])),
        Answer(np.ones(2), np.ones(7)),
        Answer(),
    ],
)
def test_a_lying_solver_proves_nothing(monkeypatch, answer):
    monkeypatch.setattr(backends.Highs, "solve", lambda *_: answer)
    lp = cube(csr_array([[-1.0, -1.0]]), [-0.5])
    assert -2.001 < lp.minimise(np.ones(2)).bound <= 0.5
    assert not lp.is_empty()


@pytest.mark.parametrize("status", range(4))
@pytest.mark.parametrize("multiplier", [5.0, -5.0, np.nan, np.inf, 1e9])
def test_a_lying_simplex_method_proves_nothing(monkeypatch, status, multiplier):
    def solve(*arguments):
        arguments[-3][:], arguments[-2][:], arguments[-1][:] = multiplier, 1.0, status
        return 1

    monkeypatch.setattr(simplex, "solve", solve)
    lp = cube(np.array([[-1.0, -1.0]]), [-0.5])
    assert lp.minimise(np.ones(2)).bound <= 0.5
    assert not lp.is_empty()


@pytest.mark.parametrize(("rows", "columns"), [(1, 40), (12, 3), (60, 25), (150, 60)])
@pytest.mark.parametrize("degenerate", [False, True])
def test_the_simplex_method_alone_agrees_with_scipy(monkeypatch, rows, columns, degenerate):
    monkeypatch.setitem(backends.BACKENDS, "highs", None)
    rng = np.random.default_rng(rows)
    matrix, costs = rng.normal(size=(rows, columns)), rng.normal(size=(8, columns))
    limit = rng.uniform(-0.1, 1, rows) + matrix @ rng.uniform(-0.5, 0.5, columns)
    if degenerate:
        matrix, costs, limit = np.tile(matrix.round(), (2, 1)), costs.round(), np.zeros(2 * rows)
    truth = [linprog(cost, matrix, limit, bounds=(-1, 1)).fun for cost in costs]
    bounds, _ = cube(matrix, limit).minimise_all(costs)
    assert bounds == pytest.approx([np.inf if t is None else t for t in truth], abs=1e-7)


@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_a_branch_gains_a_row_and_leaves_its_parent_as_it_was(form):
    parent = cube(form(np.array([[-1.0, -1.0]])), [-0.5])
    cost = np.array([1.0, 2.0])
    assert parent.minimise(cost).bound == pytest.approx(0)
    assert parent.with_row(np.array([1.0, 0.0]), 0.0).minimise(cost).bound == pytest.approx(1)
    assert parent.with_row(np.array([1.0, 1.0]), 0.4).is_empty()
    assert parent.minimise(cost).bound == pytest.approx(0)


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_users_own_highs_keeps_its_threads(ours_first):
    import highspy

    def theirs():
        highs = highspy.Highs()
        highs.setOptionValue("output_flag", False)
        highs.setOptionValue("threads", 3)
        highs.addVar(0, 1)
        assert highs.run() == highspy.HighsStatus.kOk

    def ours():
        bound = cube(csr_array([[-1.0, -1.0]]), [-0.5]).minimise(np.ones(2)).bound
        assert bound == pytest.approx(0.5)

    highspy.Highs.resetGlobalScheduler(True)
    for run in (ours, theirs, ours, theirs) if ours_first else (theirs, ours, theirs):
        run()
    highspy.Highs.resetGlobalScheduler(True)


def test_no_time_gives_the_box_bound():
    bound = cube(np.array([[-1.0, -1.0]]), [-0.5]).minimise(np.ones(2), Deadline(0)).bound
    assert bound == pytest.approx(-2)


def test_nan_and_unknown_solvers_are_refused():
    with pytest.raises(InputError, match="NaN"):
        cube(np.array([[np.nan]]), [1.0])
    with pytest.raises(InputError, match="unknown solver"):
        cube(np.ones((1, 1)), [1.0], "glpk")


def test_bounding_box():
    triangle = np.array([[-1.0, 0.0], [0.0, -1.0], [3.0, 7e-10]])
    lower, upper = bounding_box(triangle, np.array([0.0, 0.0, 1.0]))
    assert (lower <= 0).all()
    assert upper[0] >= Fraction(1, 3)
    assert upper[1] >= 1 / Fraction(7e-10)
    assert upper == pytest.approx([1 / 3, 1 / 7e-10], rel=1e-4)
    assert bounding_box(triangle[:2], np.zeros(2)) is None
