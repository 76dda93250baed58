"""Lines around a function of one variable. docs/relaxations.md has the derivations.

Every function here is convex or concave on each side of 0, or is piecewise linear.
"""

import math

from starreach.base.jit import kernel
from starreach.base.rounding import LIBM, TINY
from starreach.relaxations.functions import Fn

#: Covers two library calls and the arithmetic around them, relative to the terms' magnitudes.
VALUE_ERROR = 8 * LIBM
#: The same for a derivative. exp(−x²) is the worst: it magnifies the rounding of x² up to 745-fold.
SLOPE_ERROR = 2.0**-40


@kernel
def sigmoid(x: float) -> float:
    return 1.0 / (1.0 + math.exp(-x))


@kernel
def value(f: int, x: float, p: float, q: float) -> float:
    if f == Fn.LEAKY_RELU:
        return x if x > 0 else p * x
    if f == Fn.CLIP:
        return min(max(x, p), q)
    if f == Fn.SIGMOID:
        return sigmoid(x)
    if f == Fn.TANH:
        return math.tanh(x)
    if f == Fn.SQUARE:
        return x * x
    if f == Fn.LOG:
        return math.log(x)
    if f == Fn.EXP:
        return math.exp(x)
    if f == Fn.SQRT:
        return math.sqrt(x)
    if f == Fn.RECIPROCAL:
        return 1.0 / x
    if f == Fn.SOFTPLUS:
        return max(x, 0.0) + math.log1p(math.exp(-abs(x)))
    if f == Fn.ELU:
        return x if x > 0 else p * math.expm1(x)
    if f == Fn.ERF:
        return math.erf(x)
    return x / (1.0 + abs(x))


@kernel
def slope(f: int, x: float, right: bool, p: float, q: float) -> float:
    """f′(x) on the piece to the `right` or left of 0, which matters at a kink."""
    if f == Fn.LEAKY_RELU:
        return 1.0 if right else p
    if f == Fn.CLIP:
        return 1.0 if p < x < q else 0.0
    if f == Fn.SIGMOID:
        return sigmoid(x) * sigmoid(-x)
    if f == Fn.TANH:
        return 4.0 * sigmoid(2.0 * x) * sigmoid(-2.0 * x)
    if f == Fn.SQUARE:
        return 2.0 * x
    if f == Fn.LOG:
        return 1.0 / x
    if f == Fn.EXP:
        return math.exp(x)
    if f == Fn.SQRT:
        return 0.5 / math.sqrt(x)
    if f == Fn.RECIPROCAL:
        return -1.0 / x / x
    if f == Fn.SOFTPLUS:
        return sigmoid(x)
    if f == Fn.ELU:
        return 1.0 if right else p * math.exp(x)
    if f == Fn.ERF:
        return 2.0 / math.sqrt(math.pi) * math.exp(-x * x)
    return 1.0 / (1.0 + abs(x)) / (1.0 + abs(x))


@kernel
def _touching_point(f: int, a: float, side: float, p: float) -> float:
    """Where f′ is nearest to a on this side (±1) of 0. Its accuracy affects tightness only."""
    if f == Fn.SQUARE:
        return a / 2.0
    if f == Fn.RECIPROCAL:
        return side / math.sqrt(max(-a, 1e-300))
    a = max(a, 1e-300)
    if f == Fn.SIGMOID:
        return side * 2.0 * math.acosh(max(0.5 / math.sqrt(a), 1.0))
    if f == Fn.TANH:
        return side * math.acosh(max(1.0 / math.sqrt(a), 1.0))
    if f == Fn.LOG:
        return 1.0 / a
    if f == Fn.EXP:
        return math.log(a)
    if f == Fn.SQRT:
        return 0.25 / a / a
    if f == Fn.SOFTPLUS:
        return math.log(a / max(1.0 - a, 1e-300))
    if f == Fn.ELU:
        return math.log(a / max(p, 1e-300))
    if f == Fn.ERF:
        return side * math.sqrt(max(-math.log(a * math.sqrt(math.pi) / 2.0), 0.0))
    return side * max(1.0 / math.sqrt(a) - 1.0, 0.0)


@kernel
def _defined(f: int, l: float, u: float) -> bool:
    if not (math.isfinite(l) and math.isfinite(u)):
        return False
    if f == Fn.LOG:
        return l > 0
    if f == Fn.SQRT:
        return l >= 0
    return f != Fn.RECIPROCAL or l > 0 or u < 0


@kernel
def finite_or_all(low: float, high: float) -> tuple[float, float]:
    if math.isfinite(low) and math.isfinite(high):
        return low, high
    return -math.inf, math.inf


@kernel
def image(f: int, l: float, u: float, p: float, q: float) -> tuple[float, float]:
    """An interval around f([l, u]). It keeps f's sign, so that a later root or log is defined."""
    if not _defined(f, l, u):
        return -math.inf, math.inf
    at_l, at_u = value(f, l, p, q), value(f, u, p, q)
    low, high = min(at_l, at_u), max(at_l, at_u)
    if l < 0 < u and (f == Fn.SQUARE or f == Fn.LEAKY_RELU):
        low = min(low, 0.0)
    if f == Fn.CLIP or (f == Fn.LEAKY_RELU and (p == 0 or p == -1 or l >= 0)):
        return low, high
    low -= VALUE_ERROR * abs(low) + TINY
    high += VALUE_ERROR * abs(high) + TINY
    if f == Fn.SIGMOID or f == Fn.TANH or f == Fn.ERF or f == Fn.SOFTSIGN:
        low, high = max(low, -1.0), min(high, 1.0)
    if f == Fn.SIGMOID or f == Fn.SQUARE or f == Fn.EXP or f == Fn.SQRT or f == Fn.SOFTPLUS:
        low = max(low, 0.0)
    return finite_or_all(low, high)


@kernel
def residual(f: int, l: float, u: float, a: float, p: float, q: float) -> tuple[float, float]:
    """Bounds on f(x) − a·x over [l, u]."""
    if not _defined(f, l, u):
        return -math.inf, math.inf
    low, high, error = math.inf, -math.inf, 0.0
    kinks = (p, q) if f == Fn.CLIP else (0.0, 0.0)
    for point in (l, u, kinks[0], kinks[1]):
        x = min(max(point, l), u)
        y = value(f, x, p, q)
        low, high = min(low, y - a * x), max(high, y - a * x)
        error = max(error, VALUE_ERROR * (abs(y) + abs(a * x)))
    if f != Fn.LEAKY_RELU and f != Fn.CLIP:
        # A convex or concave piece lies between its chord and any one of its tangents.
        for side in (-1.0, 1.0):
            start, end = (max(l, 0.0), u) if side > 0 else (l, min(u, 0.0))
            if start < end:
                x = min(max(_touching_point(f, a, side, p), start), end)
                y, rate = value(f, x, p, q), slope(f, x, side > 0, p, q)
                for point in (start, end):
                    tangent = y - a * x + (rate - a) * (point - x)
                    low, high = min(low, tangent), max(high, tangent)
                drift = (SLOPE_ERROR * (abs(rate) + abs(a)) + TINY * (1 + abs(p))) * (end - start)
                error += VALUE_ERROR * (abs(y) + abs(a * x)) + drift
    # An overflow or a NaN above makes `error` or `a` non-finite, whatever min and max did with it.
    error += TINY + 0.0 * a
    return finite_or_all(low - error, high + error)


@kernel
def chord_slope(f: int, l: float, u: float, p: float, q: float) -> float:
    """The slope of the narrowest strip if f is convex or concave, and a good one otherwise."""
    if f == Fn.LEAKY_RELU and not l < 0 < u:
        return 1.0 if u > 0 else p
    if u - l <= 1e-7 * max(abs(l), abs(u)) + TINY:
        return slope(f, l / 2 + u / 2, u > 0, p, q)
    return (value(f, u, p, q) - value(f, l, p, q)) / (u - l)
