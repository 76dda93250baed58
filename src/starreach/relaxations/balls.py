"""The reach of a row of generators when some runs of its variables lie in unit 2-balls."""

import math

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.jit import kernel, summing_kernel
from starreach.base.rounding import UNIT

#: Above the root of all the squares that can underflow in one ball.
LOST_ROOT = 1e-150


@summing_kernel
def _sums(row: Array) -> tuple[float, float]:
    magnitudes = squares = 0.0
    for k in range(len(row)):
        magnitudes += abs(float(row[k]))
        squares += float(row[k]) * float(row[k])
    return magnitudes, squares


@kernel
def ball_norm(row: Array, balls: Ints) -> float:
    """An upper bound on row·α, where α ∈ [−1, 1]ᵐ and ‖α[start:stop]‖₂ ≤ 1 for each ball.

    `balls` has the starts and stops, in rising order.
    """
    total, at = 0.0, 0
    for b in range(len(balls)):
        start, stop = balls[b, 0], balls[b, 1]
        if at < start:
            total += _sums(row[at:start])[0]
        magnitudes, squares = _sums(row[start:stop])
        root = math.sqrt(squares) + LOST_ROOT
        total, at = total + (root if root < magnitudes else magnitudes), stop
    return (total + _sums(row[at:])[0]) * (1 + 4 * (len(row) + 4) * UNIT)


@kernel
def ball_norms(rows: Array, balls: Ints, out: Floats) -> None:
    for r in range(len(rows)):
        out[r] = ball_norm(rows[r], balls)
