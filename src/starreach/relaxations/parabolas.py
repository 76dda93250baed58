"""A function as a parabola around a point, with a remainder of the third order.

With few parameters the square term can be written in their products, which all values share, where
parallel planes would make it an error of each value's own. docs/parameters.md has the derivation.
"""

import math
from typing import NamedTuple

from starreach.base.rounding import TINY
from starreach.jit.compiler import kernel
from starreach.relaxations import lookup
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.unary import SLOPE_ERROR, VALUE_ERROR


class Parabola(NamedTuple):
    """|f(x + dx, y + dy) − value − a·dx − b·dy − bend·(across_x·dx + across_y·dy)²| ≤ error."""

    value: float
    a: float
    b: float
    bend: float
    across_x: float
    across_y: float
    error: float


NO_PARABOLA = Parabola(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, math.inf)


@kernel
def _curve(f: int, x: float, l: float, u: float, p: float, q: float) -> Parabola:
    """f‴ keeps its sign, so the remainder is convex on one side of x and concave on the other."""
    value, slope, bend = lookup.value(f, x, p, q), lookup.slope(f, x, p, q), lookup.bend(f, x, p, q)
    l, u = min(l, x), max(u, x)
    at_l = lookup.value(f, l, p, q) - value - (slope + bend * (l - x)) * (l - x)
    at_u = lookup.value(f, u, p, q) - value - (slope + bend * (u - x)) * (u - x)
    tilt = 0.75 * (at_u - at_l) / (u - l)  # which, for a cubic, leaves a quarter of it
    low = high = size = 0.0
    for end, rest in ((l - x, at_l), (u - x, at_u)):
        # Each side lies between its chord and its tangent, here taken at its middle.
        middle = x + end / 2
        d, there = middle - x, lookup.value(f, middle, p, q)
        rate = lookup.slope(f, middle, p, q)
        height, rise = (
            there - value - (slope + tilt + bend * d) * d,
            rate - slope - tilt - 2 * bend * d,
        )
        for point in (rest - tilt * end, height - rise * d, height + rise * (end - d)):
            low, high = min(low, point), max(high, point)
        steep = abs(rate) + abs(slope) + abs(tilt) + abs(bend * end)
        size += VALUE_ERROR * (abs(there) + abs(value) + abs(rest)) + SLOPE_ERROR * steep * abs(end)
    # The slope and the bend were rounded, so the remainder is only within `size` of that shape.
    error = (high - low) / 2 + 8 * size + TINY
    # Past that size, the bend may have underflowed.
    if not (
        lookup.defined(f, l, u, p, q) and math.isfinite(error + tilt) and u - l + abs(x) < 1e100
    ):
        error = math.inf
    return Parabola(value + (low / 2 + high / 2), slope + tilt, 0.0, bend, 1.0, 0.0, error)


@kernel
def _kink(x: float, l: float, u: float, p: float) -> Parabola:
    """A leaky ReLU. The fit is its Chebyshev series, and the remainder two parabolas."""
    if not l < 0 < u:
        return NO_PARABOLA
    middle, radius = l / 2 + u / 2, u / 2 - l / 2
    z = min(max(-middle / radius, -1.0), 1.0)
    root = math.sqrt(1 - z * z)
    bend = (1 - p) * 4 / (3 * math.pi) * root**3 / radius
    slope = (1 + p) / 2 - (1 - p) / math.pi * (z * root + math.asin(z)) + 2 * bend * (x - middle)
    low, high, size = math.inf, -math.inf, 0.0
    for rate, start, end in ((p, l, 0.0), (1.0, 0.0, u)):
        vertex = min(max(x + (rate - slope) / (2 * bend), start), end)
        for t in (start, end, vertex):
            rest = rate * t - (slope + bend * (t - x)) * (t - x)
            low, high = min(low, rest), max(high, rest)
        far = abs(x) + end - start
        size += (abs(rate) + abs(slope) + abs(bend) * far) * far
    # A vertex that is off by a rounding is off in height by that rounding squared.
    error = (high - low) / 2 + VALUE_ERROR * size + TINY if abs(bend) > 1e-100 else math.inf
    return Parabola(low / 2 + high / 2, slope, 0.0, bend, 1.0, 0.0, error)


@kernel
def _hypot(x: float, rx: float, y: float, ry: float) -> Parabola:
    """With s along (x, y) and w across it, √(s² + w²) = s + w² / (√(s² + w²) + s)."""
    length = math.hypot(x, y)
    a, b = x / length, y / length
    along, across = abs(a) * rx + abs(b) * ry, abs(b) * rx + abs(a) * ry
    if not (along < 0.75 * length and 1e-100 < length < 1e100):
        return NO_PARABOLA
    most = 0.5 / (length - along)
    least = 1 / (length + along + math.hypot(length + along, across))
    error = (most - least) / 2 * across * across
    # The direction is off by a few roundings, which each term feels in proportion to its size.
    error += SLOPE_ERROR * (length + rx + ry + most * (rx + ry) * (rx + ry))
    return Parabola(length, a, b, least / 2 + most / 2, -b, a, error)


@kernel
def has_parabola(f: int) -> bool:
    return f == Fn2.HYPOT or f == Fn.LEAKY_RELU or not math.isnan(lookup.bend(f, 1.0, 0.0, 0.0))


@kernel
def parabola(
    f: int, x: float, xl: float, xu: float, y: float, yl: float, yu: float, p: float, q: float
) -> Parabola:
    """Around (x, y), over a box. The error is infinite or NaN where there is none."""
    if f == Fn2.HYPOT and xl < 0 < xu and max(-yl, yu) < 1e-3 * (xu - xl):
        fit = _kink(x, xl, xu, -1.0)  # a real bin: |x| ≤ √(x² + y²) ≤ |x| + |y|
        return Parabola(fit.value, fit.a, 0.0, fit.bend, 1.0, 0.0, fit.error + 2 * max(-yl, yu))
    if f == Fn2.HYPOT:
        return _hypot(x, max(xu - x, x - xl), y, max(yu - y, y - yl))
    return _kink(x, xl, xu, p) if f == Fn.LEAKY_RELU else _curve(f, x, xl, xu, p, q)
