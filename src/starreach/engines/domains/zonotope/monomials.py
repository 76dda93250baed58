"""Noise symbols for the products of a set's few parameters, which all values share.

Columns 0 to k − 1 are the parameters α. The next ones are 2αᵢ² − 1 and αᵢαⱼ, in the order (0, 0),
(0, 1), ..., (1, 1), ..., which lie in [−1, 1] like any variable. A function's square term is
written in them, so that it can cancel from one band and one frame to the next.
"""

from typing import Any

from starreach.base.arrays import Array
from starreach.base.rounding import UNIT
from starreach.jit.compiler import kernel
from starreach.relaxations.parabolas import Parabola, parabola

#: The most parameters whose products fit in the first tile beside them: 4 + 10 columns.
MAX_SQUARED = 4
#: A parabola must cut the error to this share, as its products widen the ranges that follow.
GAIN = 0.7


@kernel
def _rest(v: Any, row: Array, k: int, unit: float, tiny: float) -> float:
    """A bound on all of a value's deviation that is not its first k generators."""
    rest = v.radius
    for i in range(k):
        rest -= abs(row[i])
    # The row may hold a rounded own variable, and the subtraction above has rounded k times.
    return float(max(rest, 0.0) + v.error + 8 * unit * v.radius + tiny)


@kernel
def second_order(
    op: Any, x: Any, y: Any, xs: Array, ys: Array, k: int, unit: float, tiny: float
) -> Parabola:
    """The function's parabola, with its value and error for a square term of the parameters alone.

    With the square's argument as p·α + r, what is left out is 2·(p·α)·r + r².
    """
    fit = parabola(op.function, x.centre, x.lower, x.upper, y.centre, y.lower, y.upper, op.p, op.q)
    reach = squares = 0.0
    for i in range(k):
        p = fit.across_x * xs[i] + fit.across_y * ys[i]
        reach, squares = reach + abs(p), squares + p * p
    rest = abs(fit.across_x) * _rest(x, xs, k, unit, tiny)
    rest += abs(fit.across_y) * _rest(y, ys, k, unit, tiny)
    value = fit.value + fit.bend * (squares + rest * rest) / 2
    error = fit.error + abs(fit.bend) * (2 * reach + rest / 2) * rest
    # Each product's coefficient is rounded into the row, and so is its sum with what was there.
    size = abs(fit.bend) * (reach + rest) * (reach + rest)
    error += 32 * unit * size + 2 * unit * (abs(fit.a) * x.radius + abs(fit.b) * y.radius)
    error += 4 * UNIT * abs(fit.value) + 32 * tiny * (1 + abs(fit.bend))
    return Parabola(value, fit.a, fit.b, fit.bend, fit.across_x, fit.across_y, error)


@kernel
def add_products(out: Array, fit: Parabola, xs: Array, ys: Array, k: int) -> None:
    """Add bend·(p·α)² to a row, but for its constant, which `second_order` has counted."""
    column = k
    for i in range(k):
        p = fit.across_x * xs[i] + fit.across_y * ys[i]
        for j in range(i, k):
            q = fit.across_x * xs[j] + fit.across_y * ys[j]
            out[column] += fit.bend * p * q * (0.5 if i == j else 2.0)
            column += 1
