"""Linear relaxations of an elementwise function on arrays of pre-activation bounds.

This is the Python interface to `elementwise`. Each function takes a member of `Fn` or `Fn2`, an
array [n, 10] with a `PreActivationBounds` in each row, and the function's parameters p and q. Its
results have n entries, and hold over the reals, rounding included. Where the function is undefined
or overflows, they are infinite and never NaN.

Example:
    >>> relu = parallel(Fn.LEAKY_RELU, box_bounds([-1.0], [3.0]))
    >>> float(relu.a[0]), round(float(relu.high[0]), 9)
    (0.75, 0.75)
"""

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Floats
from starreach.jit.compiler import allocating_kernel, kernel
from starreach.relaxations import elementwise, lookup
from starreach.relaxations.binary import WORKSPACE, bounds_at
from starreach.relaxations.elementwise import (
    SAMPLE_SPACE,
    best_plane,
    leaning_point,
    parallel_relaxation,
    sample,
)
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.polygon import HIGH, LOW, OVER, SLOPE, UNDER
from starreach.relaxations.polygon import LinearRelaxation as LinearRelaxation
from starreach.relaxations.polygon import box_bounds as box_bounds

#: Planes are best this far from the centre towards the extreme on their side, where bounds are met.
LEAN = 0.4
#: A parallel relaxation that is narrower than this is used for both sides.
FLAT = 1e-9


@allocating_kernel
def _fill_parallel(f: int, bounds: Floats, p: float, q: float, out: Floats) -> None:
    work = np.empty(WORKSPACE)
    for i in range(len(bounds)):
        result = parallel_relaxation(f, bounds_at(bounds, i), p, q, work)
        for k in range(6):
            out[k, i] = result[k]


@allocating_kernel
def _fill_residuals(f: int, bounds: Floats, p: float, q: float, out: Floats) -> None:
    work = np.empty(WORKSPACE)
    for i in range(len(bounds)):
        own = bounds_at(bounds, i)
        a, b = out[SLOPE, i], out[SLOPE + 1, i]
        out[LOW, i], out[HIGH, i] = elementwise.residual(f, own, a, b, p, q, work)


@allocating_kernel
def _fill_planes(f: int, bounds: Floats, p: float, q: float, lean: float, out: Floats) -> None:
    """Write the best relaxation for each side of element i to out[i, UNDER] and out[i, OVER]."""
    work, samples = np.empty(WORKSPACE), np.empty(SAMPLE_SPACE)
    for i in range(len(bounds)):
        own = bounds_at(bounds, i)
        a, b, low, high, _, _ = parallel_relaxation(f, own, p, q, work)
        bent = high - low > FLAT
        if bent:
            sample(f, own, a, b, p, q, work, samples)
        for side in (UNDER, OVER):
            plane, sign = (a, b, low, high), 1.0 if side == OVER else -1.0
            if bent:
                x0, y0 = leaning_point(f, samples, a, b, sign, lean)
                plane = best_plane(f, own, plane, sign, x0, y0, p, q, work, samples)
            for k in range(4):
                out[i, side, k] = plane[k]


@kernel
def _fill_slopes(f: int, x: Floats, p: float, q: float) -> None:
    for i in range(len(x)):
        x[i] = lookup.slope(f, x[i], p, q)


def derivative(function: Fn, x: Floats, p: float = 0.0, q: float = 0.0) -> Floats:
    """Return the function's slope at each x, as its entry gives it."""
    slopes = np.array(x, np.float64, order="C")
    _fill_slopes(int(function), slopes.reshape(-1), float(p), float(q))
    return slopes


def _parallel(function: Fn | Fn2, bounds: Floats, p: float, q: float) -> Floats:
    out = np.empty((6, len(bounds)))
    _fill_parallel(int(function), np.ascontiguousarray(bounds), float(p), float(q), out)
    return out


def parallel(
    function: Fn | Fn2, bounds: Floats, p: float = 0.0, q: float = 0.0
) -> LinearRelaxation:
    """Relax each element between parallel planes, as a zonotope needs."""
    return LinearRelaxation(*_parallel(function, bounds, p, q)[:4])


def image(
    function: Fn | Fn2, bounds: Floats, p: float = 0.0, q: float = 0.0
) -> tuple[Floats, Floats]:
    """Bound the function's values on each element's bounds."""
    lower, upper = _parallel(function, bounds, p, q)[4:]
    return lower, upper


def residual(
    function: Fn | Fn2, bounds: Floats, a: ArrayLike, b: ArrayLike, p: float = 0.0, q: float = 0.0
) -> LinearRelaxation:
    """Return the relaxations that have the slopes a and b."""
    out = np.empty((4, len(bounds)))
    out[SLOPE], out[SLOPE + 1] = a, b if isinstance(function, Fn2) else 0.0
    _fill_residuals(int(function), np.ascontiguousarray(bounds), float(p), float(q), out)
    return LinearRelaxation(*out)


def planes(
    function: Fn | Fn2, bounds: Floats, p: float = 0.0, q: float = 0.0
) -> tuple[LinearRelaxation, LinearRelaxation]:
    """Return two relaxations: the first has the best lower plane, the second the best upper one."""
    out = np.empty((len(bounds), 2, 4))
    _fill_planes(int(function), np.ascontiguousarray(bounds), float(p), float(q), LEAN, out)
    return LinearRelaxation(*out[:, UNDER].T), LinearRelaxation(*out[:, OVER].T)
