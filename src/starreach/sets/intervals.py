"""Interval arithmetic, rounded outward. An overflow gives an infinite bound, never NaN."""

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.rounding import TINY, gamma, up
from starreach.solvers.matrices import Matrix


@np.errstate(all="ignore")
def add_up(a: Floats, b: Floats) -> Floats:
    """The least float that is at least a + b: Knuth's two-sum tells which way it was rounded."""
    total = a + b
    part = total - a
    lost = (a - (total - part)) + (b - part)
    return np.where(np.isnan(total), np.inf, np.where(lost <= 0, total, up(total)))


def add_down(a: Floats, b: Floats) -> Floats:
    return 0.0 - add_up(-a, -b)


@np.errstate(all="ignore")
def midpoint_radius(lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
    """A ball around each interval. A point has radius 0; an unbounded interval is 0 ± inf."""
    centre = np.where(lower == upper, lower, lower / 2 + upper / 2)
    centre = np.where(np.isfinite(centre), centre, 0.0)
    return centre, np.maximum(np.maximum(add_up(upper, -centre), add_up(centre, -lower)), 0.0)


@np.errstate(all="ignore")
def times(weight: Matrix, vector: Floats) -> Floats:
    """weight @ vector, where a 1-D weight is a diagonal."""
    return np.asarray(weight * vector if weight.ndim == 1 else weight @ vector)


@np.errstate(all="ignore")
def magnified(weight: Matrix, radius: Floats) -> Floats:
    """An upper bound on |weight| @ radius, in which 0·inf is 0."""
    magnitudes, finite = abs(weight), np.isfinite(radius)
    result = times(magnitudes, np.where(finite, radius, 0.0)) * (1 + gamma(terms(weight))) + TINY
    if not finite.all():
        result[times(magnitudes, 1.0 - finite) > 0] = np.inf
    return result


def terms(weight: Matrix) -> int:
    """How many products an entry of weight @ x sums."""
    return 1 if weight.ndim == 1 else int(weight.shape[1])


@np.errstate(all="ignore")
def mapped(weight: Matrix, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
    """Bounds on weight @ x."""
    centre, radius = midpoint_radius(lower, upper)
    radius = magnified(weight, up(radius + gamma(terms(weight)) * np.abs(centre)))
    centre = times(weight, centre)
    radius = np.where(np.isfinite(centre), radius, np.inf)
    return add_down(centre, -radius), add_up(centre, radius)
