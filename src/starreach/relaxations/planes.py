"""Relaxations for arrays of regions. Every bound holds over the reals, rounding included.

Each row of an array of regions is a `PreActivationBounds`. Where a function is undefined or overflows,
bounds are infinite and never NaN.

>>> s = strip(Fn.LEAKY_RELU, box_bounds([-1.0], [3.0]))
>>> float(s.a[0]), round(float(s.high[0]), 9)
(0.75, 0.75)
"""

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Floats
from starreach.jit.compiler import allocating_kernel
from starreach.relaxations import parallel_planes as strips
from starreach.relaxations.envelope import SAMPLES, best_plane, leaning_point, sample
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.outline import region_at
from starreach.relaxations.parallel_planes import narrow_relaxation
from starreach.relaxations.polygon import HIGH, LOW, OVER, SLOPE, UNDER
from starreach.relaxations.polygon import LinearRelaxation as LinearRelaxation
from starreach.relaxations.polygon import box_bounds as box_bounds
from starreach.relaxations.products import WORKSPACE

#: Planes are best this far from the centre towards the extreme on their side, where bounds are met.
LEAN = 0.4
#: A strip narrower than this is used for both sides.
FLAT = 1e-9


@allocating_kernel
def _strips(f: int, regions: Floats, p: float, q: float, out: Floats) -> None:
    work = np.empty(WORKSPACE)
    for i in range(len(regions)):
        result = narrow_relaxation(f, region_at(regions, i), p, q, work)
        for k in range(6):
            out[k, i] = result[k]


@allocating_kernel
def _residuals(f: int, regions: Floats, p: float, q: float, out: Floats) -> None:
    work = np.empty(WORKSPACE)
    for i in range(len(regions)):
        region = region_at(regions, i)
        a, b = out[SLOPE, i], out[SLOPE + 1, i]
        out[LOW, i], out[HIGH, i] = strips.residual(f, region, a, b, p, q, work)


@allocating_kernel
def fill_planes(f: int, regions: Floats, p: float, q: float, lean: float, out: Floats) -> None:
    """Write the best strip for each side of the function to out[i, UNDER] and [i, OVER]."""
    work, samples = np.empty(WORKSPACE), np.empty((SAMPLES, 3))
    for i in range(len(regions)):
        region = region_at(regions, i)
        a, b, low, high, _, _ = narrow_relaxation(f, region, p, q, work)
        bent = high - low > FLAT
        if bent:
            sample(f, region, a, b, p, q, work, samples)
        for side in (UNDER, OVER):
            plane, sign = (a, b, low, high), 1.0 if side == OVER else -1.0
            if bent:
                x0, y0 = leaning_point(f, samples, a, b, sign, lean)
                plane = best_plane(f, region, plane, sign, x0, y0, p, q, work, samples)
            for k in range(4):
                out[i, side, k] = plane[k]


def _narrow(function: Fn | Fn2, region: Floats, p: float, q: float) -> Floats:
    out = np.empty((6, len(region)))
    _strips(int(function), np.ascontiguousarray(region), float(p), float(q), out)
    return out


def strip(function: Fn | Fn2, region: Floats, p: float = 0.0, q: float = 0.0) -> LinearRelaxation:
    """A narrow strip over each region."""
    return LinearRelaxation(*_narrow(function, region, p, q)[:4])


def image(
    function: Fn | Fn2, region: Floats, p: float = 0.0, q: float = 0.0
) -> tuple[Floats, Floats]:
    """An interval around the function's values on each region."""
    lower, upper = _narrow(function, region, p, q)[4:]
    return lower, upper


def residual(
    function: Fn | Fn2, region: Floats, a: ArrayLike, b: ArrayLike, p: float = 0.0, q: float = 0.0
) -> LinearRelaxation:
    """The strips with these slopes."""
    out = np.empty((4, len(region)))
    out[SLOPE], out[SLOPE + 1] = a, b if isinstance(function, Fn2) else 0.0
    _residuals(int(function), np.ascontiguousarray(region), float(p), float(q), out)
    return LinearRelaxation(*out)


def planes(
    function: Fn | Fn2, region: Floats, p: float = 0.0, q: float = 0.0
) -> tuple[LinearRelaxation, LinearRelaxation]:
    """Two strips: the first has the best lower side, the second the best upper side."""
    out = np.empty((len(region), 2, 4))
    fill_planes(int(function), np.ascontiguousarray(region), float(p), float(q), LEAN, out)
    return LinearRelaxation(*out[:, UNDER].T), LinearRelaxation(*out[:, OVER].T)
