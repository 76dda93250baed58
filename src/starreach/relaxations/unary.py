"""Sound bounds on an elementwise function of one variable, and on its residual f(x) − a·x.

The kernels here read only the function's entry in `functions`, so they serve any function that is
added there. They take its code f, the range [l, u] of x and its parameters p and q. Outside its
domain, or on overflow, their bounds are infinite. docs/relaxations.md has the derivations.
"""

import math

import numpy as np

from starreach.base.rounding import LIBM, TINY, UNIT
from starreach.jit.compiler import kernel
from starreach.relaxations import lookup
from starreach.relaxations.functions import Family
from starreach.relaxations.lookup import slope, value

# Rounding constants, which docs/rounding.md counts.
#: The error of two library calls and the arithmetic around them, relative to the terms' sizes.
VALUE_ERROR = 8 * LIBM
#: The same for a derivative. exp(−x²) is the worst: it magnifies the rounding of x² up to 745-fold.
SLOPE_ERROR = 2.0**-40

# Tuning values, which cannot affect soundness.
#: A range this narrow, beside its offset, has a chord whose slope is mostly rounding.
SHORT_CHORD = 1e-7
#: The search for a touching point ends within this share of the slopes' range, or gives up.
SEARCH_TOLERANCE, SEARCH_STEPS = 1e-4, 40


@kernel
def finite_or_all(low: float, high: float) -> tuple[float, float]:
    """Return the interval, or the whole line if an end is infinite or NaN."""
    if math.isfinite(low) and math.isfinite(high):
        return low, high
    return -math.inf, math.inf


@kernel
def _arguments(f: int, l: float, u: float, p: float, q: float) -> tuple[float, float, bool]:
    """Return the range on which f must be bounded, and whether f is defined on all of it."""
    if lookup.blurred(f) and p > 0:
        l, u = np.nextafter(l - p, -math.inf), np.nextafter(u + p, math.inf)
    return l, u, math.isfinite(l) and math.isfinite(u) and lookup.defined(f, l, u, p, q)


@kernel
def image(f: int, l: float, u: float, p: float, q: float) -> tuple[float, float]:
    """Bound f on [l, u]. The interval keeps f's sign, so that a later root or log is defined."""
    l, u, defined = _arguments(f, l, u, p, q)
    if not defined:
        return -math.inf, math.inf
    at_l, at_u = value(f, l, p, q), value(f, u, p, q)
    trough, peak = lookup.turns(f, l, u, p, q)
    low, high = min(at_l, at_u, trough), max(at_l, at_u, peak)
    if lookup.exact(f, l, u, p, q):
        return low, high
    error, (least, most) = lookup.absolute_error(f) + TINY, lookup.codomain(f)
    low -= VALUE_ERROR * abs(low) + error
    high += VALUE_ERROR * abs(high) + error
    return finite_or_all(max(low, least), min(high, most))


@kernel
def _search(f: int, a: float, start: float, end: float, p: float, q: float) -> float:
    """Find where f′, which is monotone on [start, end], is nearest to a."""
    before, after = slope(f, start, p, q) - a, slope(f, end, p, q) - a
    x = start if abs(before) < abs(after) else end
    enough = SEARCH_TOLERANCE * abs(after - before) / max(end - start, 1.0)
    for step in range(SEARCH_STEPS if before * after < 0 else 0):
        # Interpolation is quick on a short piece, and every third step halves a long one.
        x = start + (end - start) * (0.5 if step % 3 == 2 else before / (before - after))
        miss = slope(f, x, p, q) - a
        if abs(miss) <= enough:
            break
        if (miss < 0) == (before < 0):
            start, before = x, miss
        else:
            end, after = x, miss
    return x


@kernel
def residual(f: int, l: float, u: float, a: float, p: float, q: float) -> tuple[float, float]:
    """Bound f(x) − a·x on [l, u], for any slope a.

    The function's breaks cut the range into at most three pieces. A linear piece or a stair has its
    extremes at its ends. A convex or concave piece lies between its chord and a tangent, and the
    tangent of slope a makes the bound exact.
    """
    l, u, defined = _arguments(f, l, u, p, q)
    if not defined:
        return -math.inf, math.inf
    family, absolute = lookup.family(f), lookup.absolute_error(f)
    first, last = lookup.breaks(f, l, u, p, q)
    if math.isnan(first):
        least, most = lookup.codomain(f)
        error = VALUE_ERROR * (max(-least, most) + abs(a) * max(-l, u))
        return finite_or_all(least - max(a * l, a * u) - error, most - min(a * l, a * u) + error)
    corners = (l, u, first, last, first, last)
    if family == Family.STAIRS:  # both sides of each jump
        left, right = np.nextafter(first, -math.inf), np.nextafter(first, math.inf)
        corners = (l, u, left, right, np.nextafter(last, -math.inf), np.nextafter(last, math.inf))
    low, high, error = math.inf, -math.inf, 0.0
    for k in range(6 if family == Family.STAIRS else 3 if first == last else 4):
        x = corners[k]
        if k < 2 or l < x < u:
            y = value(f, x, p, q)
            low, high = min(low, y - a * x), max(high, y - a * x)
            error = max(error, VALUE_ERROR * (abs(y) + abs(a * x)))
    # A convex or concave piece lies between its chord and any one of its tangents.
    ends = (l, min(max(first, l), u), min(max(last, l), u), u)
    for k in range(3 if family == Family.SMOOTH else 0):
        start, end = ends[k], ends[k + 1]
        if start < end:
            x = lookup.touching_point(f, a, start / 2 + end / 2, p)
            if math.isnan(x):
                x = _search(f, a, start, end, p, q)
            # At a break itself, `slope` would be the previous piece's.
            past_break = start + (2 * UNIT * abs(start) + TINY)
            x = min(max(x, past_break if k else start), end)
            y, rate = value(f, x, p, q), slope(f, x, p, q)
            for point in (start, end):
                tangent = y - a * x + (rate - a) * (point - x)
                low, high = min(low, tangent), max(high, tangent)
            rate_error = SLOPE_ERROR * (abs(rate) + abs(a)) + TINY * (1 + abs(p)) + absolute
            error += VALUE_ERROR * (abs(y) + abs(a * x)) + rate_error * (end - start)
    if family == Family.STAIRS:
        error += abs(a) * (TINY + (p * (1 + VALUE_ERROR) if lookup.blurred(f) and p > 0 else 0.0))
    # An overflow or a NaN above makes `error` or `a` non-finite, whatever min and max did with it.
    error += absolute + TINY + 0.0 * a
    return finite_or_all(low - error, high + error)


@kernel
def chord_slope(f: int, l: float, u: float, p: float, q: float) -> float:
    """Choose the slope for parallel planes. For a convex or concave f it is the best one."""
    family = lookup.family(f)
    if family == Family.LINEAR:
        first, last = lookup.breaks(f, l, u, p, q)
        if not (l < first < u or l < last < u):
            return slope(f, u, p, q)
    if family == Family.STAIRS or u - l <= SHORT_CHORD * max(abs(l), abs(u)) + TINY:
        return slope(f, l / 2 + u / 2, p, q)
    return (value(f, u, p, q) - value(f, l, p, q)) / (u - l)
