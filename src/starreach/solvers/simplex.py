"""A compiled dual simplex method for the small, dense linear programs of star sets.

Exact reachability solves hundreds of thousands of programs with a few variables each, and one call
of a general solver costs more than a hundred of them. This is the bounded dual simplex method with
the bound-flipping ratio test (Maros, "A generalized dual phase-2 simplex algorithm", EJOR 2003).
It starts from the best corner of the box, and brings in a row only once that row is violated.

Nothing here is trusted. `solvers.lp` rebuilds each bound from the multipliers.
"""

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.jit.compiler import allocating_kernel, kernel, summing_kernel

#: How a program ended. `STOPPED` is early, with multipliers that are valid but not optimal.
STOPPED, OPTIMAL, INFEASIBLE, FAILED = range(4)
#: How far a point may break a row or a bound, relative to its size.
TOLERANCE = 1e-11
#: Costs are perturbed by this relative amount, so that no two ratios tie and nothing cycles.
PERTURBATION = 1e-13
#: After this many multiplications a call returns, so that Python can look at the clock.
WORK_PER_CALL = 5e7


@summing_kernel
def _dot(a: Floats, b: Floats, count: int) -> float:
    total = 0.0
    for j in range(count):
        total += a[j] * b[j]
    return total


@summing_kernel
def _substitute(row: Floats, column: int, expression: Floats) -> None:
    """Replace the variable of this column by its expression in the new nonbasic variables."""
    factor, row[column] = row[column], 0.0
    if factor != 0:
        for j in range(len(row)):
            row[j] += factor * expression[j]


@kernel
def _sift(heap: Ints, keys: Floats, at: int, size: int) -> None:
    """Restore a binary min-heap of `size` indices into `keys`, downwards from position `at`."""
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size and keys[heap[child + 1]] < keys[heap[child]]:
            child += 1
        if keys[heap[at]] <= keys[heap[child]]:
            return
        heap[at], heap[child], at = heap[child], heap[at], child


@allocating_kernel
def solve(
    matrix: Floats,
    limit: Floats,
    lower: Floats,
    upper: Floats,
    costs: Floats,
    enough: Floats,
    sides_only: bool,
    first: int,
    budget: float,
    multipliers: Floats,
    points: Floats,
    status: Ints,
) -> int:
    """Minimise each cost from `first` on, subject to matrix @ x ≤ limit and lower ≤ x ≤ upper.

    The state is a dictionary: each of n columns holds a nonbasic variable, which is an x at one of
    its bounds or the slack of a binding row. `tableau` expresses the basic x in those columns. The
    expression of a basic slack is computed only when it leaves.

    Args:
        matrix: The rows, [m, n].
        limit: Their limits, [m].
        lower: The lower bounds, [n], which are finite.
        upper: The upper bounds, [n], which are finite and greater.
        costs: The objectives, [q, n].
        enough: For each objective, a value past which it need not be raised, [q].
        sides_only: Skip an objective if an earlier optimum shows that it falls short of `enough`.
        first: The objective to start with.
        budget: The most multiplications to spend.
        multipliers: Zeros, [q, m], that become each row's multiplier, or a Farkas ray.
        points: Filled with each optimum, [q, n].
        status: `STOPPED` throughout, [q], until a program ends in another way.

    Returns:
        The first objective that was not started.
    """
    m, n = matrix.shape
    tableau, basic = np.empty((min(m, n) + 1, n)), np.empty(min(m, n) + 1, np.int64)
    nonbasic, heap, violated = np.empty(n, np.int64), np.empty(n, np.int64), np.empty(m, np.int64)
    # `side` is 1 for a nonbasic variable that can only rise, and −1 for one that can only fall.
    side, reduced, row, ratios = np.empty(n), np.empty(n), np.empty(n), np.empty(n)
    sizes, ends, work = np.empty(m), np.empty(m, np.int64), float(m * n)
    for i in range(m):
        sizes[i], ends[i] = 1e-300, 0
        for j in range(n):
            if matrix[i, j] != 0:
                sizes[i], ends[i] = sizes[i] + abs(matrix[i, j]) * (upper[j] - lower[j]), j + 1

    for q in range(first, len(costs)):
        if work > min(budget, WORK_PER_CALL) and q > first:
            return q
        cost, x, known, scale = costs[q], points[q], False, 0.0
        for earlier in range(q if sides_only else 0):
            if status[earlier] == OPTIMAL and _dot(cost, points[earlier], n) < enough[q]:
                known = True
                break
        if known:
            continue
        for j in range(n):
            scale = max(scale, abs(cost[j]) * (upper[j] - lower[j]))
        for j in range(n):
            nonbasic[j], side[j] = j, 1.0 if cost[j] > 0 else -1.0
            x[j] = lower[j] if cost[j] > 0 else upper[j]
            nudge = PERTURBATION * (1 + (0.618034 * j) % 1) * (scale if scale > 0 else 1.0)
            reduced[j] = cost[j] + side[j] * nudge / (upper[j] - lower[j])

        rank, candidates, ending, leaving, sign = 0, 0, FAILED, 0, 1.0
        for _ in range(20 * (m + n) + 100):
            if work > budget or _dot(cost, x, n) > enough[q] + TOLERANCE * scale:
                ending = STOPPED
                break
            # The leaving variable is the most violated one. All rows are priced only when none of
            # those that were violated last time still is.
            worst, excess, place = TOLERANCE, 0.0, -1
            for k in range(rank):
                j = basic[k]
                beyond = max(lower[j] - x[j], x[j] - upper[j])
                if beyond > worst * (upper[j] - lower[j]):
                    worst, excess, place, leaving = beyond / (upper[j] - lower[j]), beyond, k, j
                    sign = 1.0 if x[j] < lower[j] else -1.0
            for everything in range(2):
                count, candidates = m if everything else candidates, 0
                for at in range(count):
                    i = at if everything else violated[at]
                    beyond = _dot(matrix[i], x, ends[i]) - limit[i]
                    if beyond > TOLERANCE * sizes[i]:
                        violated[candidates], candidates = i, candidates + 1
                        if beyond > worst * sizes[i]:
                            worst, excess, place = beyond / sizes[i], beyond, -1
                            leaving, sign = n + i, 1.0
                work += count * n
                if excess > 0:
                    break
            if excess == 0:
                ending = OPTIMAL
                break

            # `row` expresses the leaving variable, which must move by `excess` towards `sign`.
            for j in range(n):
                if place >= 0:
                    row[j] = tableau[place, j]
                else:
                    row[j] = -matrix[leaving - n, nonbasic[j]] if nonbasic[j] < n else 0.0
            for k in range(rank if place < 0 else 0):
                factor = matrix[leaving - n, basic[k]]
                if factor != 0:
                    for j in range(n):
                        row[j] -= factor * tableau[k, j]

            size, negligible = 0, 1e-2 * TOLERANCE * excess / worst
            for j in range(n):
                v = nonbasic[j]
                span = upper[v] - lower[v] if v < n else sizes[v - n]
                if sign * side[j] * row[j] * span > negligible:
                    ratios[j] = max(side[j] * reduced[j], 0.0) / abs(row[j])
                    heap[size], size = j, size + 1
            for at in range(size // 2 - 1, -1, -1):
                _sift(heap, ratios, at, size)
            entering, left = -1, excess
            while size and entering < 0:
                j, size = heap[0], size - 1
                heap[0] = heap[size]
                _sift(heap, ratios, 0, size)
                v, step = nonbasic[j], left / abs(row[j])
                # A variable that cannot mend the rest alone flips to its other bound.
                if v >= n or left - abs(row[j]) * (upper[v] - lower[v]) < negligible:
                    entering = j
                else:
                    step = upper[v] - lower[v]
                    left -= step * abs(row[j])
                step *= side[j]
                if v < n:
                    x[v] += step
                for k in range(rank):
                    x[basic[k]] += tableau[k, j] * step
                side[j] = -side[j]
            if entering < 0:
                ending = INFEASIBLE
                break

            pivot, row[entering] = row[entering], -1.0
            for j in range(n):
                row[j] /= -pivot
            if place >= 0:
                x[leaving], rank = lower[leaving] if sign > 0 else upper[leaving], rank - 1
                basic[place] = basic[rank]
                for j in range(n):
                    tableau[place, j] = tableau[rank, j]
            _substitute(reduced, entering, row)
            for k in range(rank):
                _substitute(tableau[k], entering, row)
            if nonbasic[entering] < n:
                if rank == len(basic):  # Only rounding can make a row enter twice.
                    break
                for j in range(n):
                    tableau[rank, j] = row[j]
                basic[rank], rank = nonbasic[entering], rank + 1
            nonbasic[entering], side[entering] = leaving, sign
            work += (2 * rank + 20) * n

        status[q] = ending
        for j in range(n):
            if nonbasic[j] >= n:
                weight = -sign * row[j] if ending == INFEASIBLE else reduced[j]
                multipliers[q, nonbasic[j] - n] = max(weight, 0.0)
        if ending == INFEASIBLE:
            if leaving >= n:
                multipliers[q, leaving - n] = 1.0
            break
    return len(costs)
