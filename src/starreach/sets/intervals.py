"""Interval arithmetic on arrays, rounded outward.

Forms and enclosures are built on these functions. An overflow gives an infinite bound, never NaN.
"""

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.rounding import TINY, UNIT, gamma
from starreach.solvers.matrices import Matrix


@np.errstate(all="ignore")
def add_up(a: Floats, b: Floats) -> Floats:
    """Return the least float that is at least a + b. Knuth's two-sum tells how it was rounded."""
    total = a + b
    part = total - a
    lost = (a - (total - part)) + (b - part)
    return np.where(lost <= 0, total, np.fmin(np.nextafter(total, np.inf), np.inf))


def add_down(a: Floats, b: Floats) -> Floats:
    """Return the greatest float that is at most a + b."""
    return 0.0 - add_up(-a, -b)


def all_finite(values: Array) -> bool:
    """Tell whether no entry is infinite or NaN, faster than `all` does on a small array."""
    return bool(np.count_nonzero(np.isfinite(values)) == values.size)


def around(centre: Floats, radius: Floats) -> tuple[Floats, Floats]:
    """Return bounds on centre ± radius, for a radius that may itself be two roundings too small.

    Where the centre is not finite, so is a bound, or it is NaN.
    """
    radius = radius * (1 + 8 * UNIT) + 4 * UNIT * np.abs(centre)
    return centre - radius, centre + radius


@np.errstate(all="ignore")
def midpoint_radius(lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
    """Return a ball around each interval. A point has radius 0, and an unbounded one is 0 ± inf."""
    centre = np.where(lower == upper, lower, lower / 2 + upper / 2)
    centre = np.where(np.isfinite(centre), centre, 0.0)
    return centre, np.maximum(np.maximum(add_up(upper, -centre), add_up(centre, -lower)), 0.0)


def times(weight: Matrix, vector: Floats) -> Floats:
    """Return weight @ vector, where a 1-D weight is a diagonal."""
    product: Floats = weight * vector if weight.ndim == 1 else weight @ vector
    return product


def product_error(weight: Matrix, size: Floats, radius: Floats, bias: Floats | None) -> Floats:
    """Bound how far the computed weight @ centre + bias is from the exact image of a point near it.

    Args:
        weight: A matrix [k, n], or a diagonal [n].
        size: An upper bound on the magnitude of the centre, [n], which pays for the rounding.
        radius: How far the point may be from the centre, [n]. It may be infinite: 0·inf is 0 here.
        bias: The vector that is added, [k], if any.
    """
    rounding = gamma(2 if weight.ndim == 1 else weight.shape[1] + 1)
    magnitudes, radius = abs(weight), np.nextafter(radius + rounding * size, np.inf)
    error = times(magnitudes, radius)
    if not all_finite(error):
        finite = np.isfinite(radius)
        error = times(magnitudes, np.where(finite, radius, 0.0))
        error[times(magnitudes, 1.0 - finite) > 0] = np.inf
    if bias is not None:
        error += 4 * UNIT * np.abs(bias)
    return error * (1 + rounding) + TINY


@np.errstate(all="ignore")
def mapped(
    weight: Matrix, lower: Floats, upper: Floats, bias: Floats | None = None
) -> tuple[Floats, Floats]:
    """Return bounds on weight @ x + bias, for lower ≤ x ≤ upper. A 1-D weight is a diagonal."""
    centre = lower / 2 + upper / 2
    centre[~np.isfinite(centre)] = 0.0
    radius = np.maximum(upper - centre, centre - lower) * (1 + 4 * UNIT)
    image = times(weight, centre) if bias is None else times(weight, centre) + bias
    low, high = around(image, product_error(weight, np.abs(centre), radius, bias))
    return np.fmax(low, -np.inf), np.fmin(high, np.inf)
