"""Relaxations for arrays of regions. Every bound holds over the reals, rounding included.

A region is a row (xl, xu, yl, yu, kx, ky, sl, su, dl, du), as in `relaxations.polygon`. Where a
function is undefined or overflows, bounds are infinite and never NaN.

>>> s = strip(Fn.LEAKY_RELU, box_region([-1.0], [3.0]))
>>> float(s.a[0]), round(float(s.high[0]), 9)
(0.75, 0.75)
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Floats
from starreach.base.jit import allocating_kernel
from starreach.relaxations import strips
from starreach.relaxations.envelope import SAMPLES, best_plane, leaning_point, sample
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.polygon import region_at
from starreach.relaxations.products import WORKSPACE
from starreach.relaxations.strips import code, narrow_strip

#: Planes are best this far from the centre towards the extreme on their side, where bounds are met.
LEAN = 0.4


class Strip(NamedTuple):
    """low ≤ f(x, y) − a·x − b·y ≤ high."""

    a: Floats
    b: Floats
    low: Floats
    high: Floats


def box_region(xl: ArrayLike, xu: ArrayLike, yl: ArrayLike = 0.0, yu: ArrayLike = 0.0) -> Floats:
    """Boxes, with kx and ky that make each a square, and no corner cut."""
    sides = np.array(np.broadcast_arrays(xl, xu, yl, yu), np.float64).reshape(4, -1)
    with np.errstate(all="ignore"):
        scales = 2 / (sides[1::2] - sides[::2])
    scales[~((scales > 1e-100) & (scales < 1e100))] = 1.0
    uncut = np.broadcast_to([[-np.inf], [np.inf], [-np.inf], [np.inf]], sides.shape)
    return np.ascontiguousarray(np.vstack([sides, scales, uncut]).T)


@allocating_kernel
def _strips(f: int, regions: Floats, p: float, q: float, out: Floats) -> None:
    work = np.empty(WORKSPACE)
    for i in range(len(regions)):
        result = narrow_strip(f, region_at(regions, i), p, q, work)
        for k in range(6):
            out[k, i] = result[k]


@allocating_kernel
def _residuals(f: int, regions: Floats, p: float, q: float, out: Floats) -> None:
    work = np.empty(WORKSPACE)
    for i in range(len(regions)):
        region = region_at(regions, i)
        out[2, i], out[3, i] = strips.residual(f, region, out[0, i], out[1, i], p, q, work)


@allocating_kernel
def fill_planes(f: int, regions: Floats, p: float, q: float, lean: float, out: Floats) -> None:
    """Write the strips that are best under and over the function to out[i, 0] and [i, 1]."""
    work, samples = np.empty(WORKSPACE), np.empty((SAMPLES, 3))
    for i in range(len(regions)):
        region = region_at(regions, i)
        a, b, low, high, _, _ = narrow_strip(f, region, p, q, work)
        bent = high - low > 1e-9
        if bent:
            sample(f, region, a, b, p, q, work, samples)
        for side in range(2):
            plane, sign = (a, b, low, high), 2.0 * side - 1
            if bent:
                x0, y0 = leaning_point(f, samples, a, b, sign, lean)
                plane = best_plane(f, region, plane, sign, x0, y0, p, q, work, samples)
            for k in range(4):
                out[i, side, k] = plane[k]


def _narrow(function: Fn | Fn2, region: Floats, p: float, q: float) -> Floats:
    out = np.empty((6, len(region)))
    _strips(code(function), np.ascontiguousarray(region), float(p), float(q), out)
    return out


def strip(function: Fn | Fn2, region: Floats, p: float = 0.0, q: float = 0.0) -> Strip:
    """A narrow strip over each region."""
    return Strip(*_narrow(function, region, p, q)[:4])


def image(
    function: Fn | Fn2, region: Floats, p: float = 0.0, q: float = 0.0
) -> tuple[Floats, Floats]:
    """An interval around the function's values on each region."""
    lower, upper = _narrow(function, region, p, q)[4:]
    return lower, upper


def residual(
    function: Fn | Fn2, region: Floats, a: ArrayLike, b: ArrayLike, p: float = 0.0, q: float = 0.0
) -> Strip:
    """The strips with these slopes."""
    out = np.empty((4, len(region)))
    out[0], out[1] = a, b if isinstance(function, Fn2) else 0.0
    _residuals(code(function), np.ascontiguousarray(region), float(p), float(q), out)
    return Strip(*out)


def planes(
    function: Fn | Fn2, region: Floats, p: float = 0.0, q: float = 0.0
) -> tuple[Strip, Strip]:
    """Two strips: the first has the best lower side, the second the best upper side."""
    out = np.empty((len(region), 2, 4))
    fill_planes(code(function), np.ascontiguousarray(region), float(p), float(q), LEAN, out)
    return Strip(*out[:, 0].T), Strip(*out[:, 1].T)
