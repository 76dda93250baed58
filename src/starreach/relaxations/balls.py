"""Support functions of a zonotope whose noise symbols partly lie in unit norm balls.

The support function of a row of generators is the greatest value of row·α. Where α is free in [−1,
1]ᵐ, that is Σ|row|. A run of symbols that lies in a ball adds its dual norm instead, by Hölder's
inequality. docs/norms.md has the derivation.

A table has a row for each run, in rising order: where it starts and stops, its norm's order, and
whether it is one of the *shared* runs, which together make up the one ball of a set's noise. Every
run lies in the unit 2-ball, so code that reads only the first two columns is sound.
"""

import math

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.rounding import UNIT
from starreach.jit.compiler import kernel, summing_kernel

START, STOP, ORDER, SHARED = range(4)
FIELDS = 4
#: Above the root of all the squares that can underflow in one ball.
LOST_ROOT = 1e-150


@summing_kernel
def _sums(row: Array) -> tuple[float, float]:
    """Return the row's sum of magnitudes and its sum of squares."""
    magnitudes = squares = 0.0
    for k in range(len(row)):
        entry = np.float64(row[k])  # In a kernel, `float` would leave a float32 as it is.
        magnitudes += abs(entry)
        squares += entry * entry
    return magnitudes, squares


@kernel
def _peak(row: Array) -> float:
    peak = 0.0
    for k in range(len(row)):
        peak = max(peak, abs(row[k]))
    return peak


@kernel
def _least(magnitudes: float, squares: float, peak: float, order: int) -> float:
    """Return the dual norm, unless the box gives less. A NaN comes through `magnitudes`."""
    dual = peak if order == 1 else math.sqrt(squares) + LOST_ROOT
    return dual if dual < magnitudes else magnitudes


@kernel
def _runs(row: Array, balls: Ints) -> tuple[float, float]:
    """Return the runs' sum of magnitudes and their support function, before rounding."""
    boxed = support = 0.0
    all_magnitudes, all_squares, all_peak, shared_order = 0.0, 0.0, 0.0, 2
    for b in range(len(balls)):
        run, order = row[balls[b, START] : balls[b, STOP]], balls[b, ORDER]
        magnitudes, squares = _sums(run)
        peak, boxed = _peak(run) if order == 1 else 0.0, boxed + magnitudes
        if balls[b, SHARED]:
            all_magnitudes, all_squares = all_magnitudes + magnitudes, all_squares + squares
            all_peak, shared_order = max(all_peak, peak), order
        else:
            support += _least(magnitudes, squares, peak, order)
    return boxed, support + _least(all_magnitudes, all_squares, all_peak, shared_order)


@kernel
def ball_norm(row: Array, balls: Ints) -> float:
    """Bound the support function: row·α, for any α ∈ [−1, 1]ᵐ that lies in these balls."""
    total, at = _runs(row, balls)[1], 0
    for b in range(len(balls)):
        if at < balls[b, START]:
            total += _sums(row[at : balls[b, START]])[0]
        at = balls[b, STOP]
    return (total + _sums(row[at:])[0]) * (1 + 4 * (len(row) + 4) * UNIT)


@kernel
def ball_saving(row: Array, balls: Ints) -> float:
    """Bound from below what the balls take off Σ|row|. It reads only their runs."""
    boxed, support = _runs(row, balls)
    return boxed - support - 8 * (len(row) + 4) * UNIT * boxed


@kernel
def ball_norms(rows: Array, balls: Ints, out: Floats) -> None:
    """Write the `ball_norm` of each row to `out`."""
    for r in range(len(rows)):
        out[r] = ball_norm(rows[r], balls)
