"""Bounds on an elementwise function's slopes, and on how far it is from an interpolant of it.

The mesh domain evaluates a function at the nodes of a mesh, and needs these bounds for what lies
between them. The kernels read only the function's entry in `functions`, as those of `unary` do. A
bound that is not known is infinite. docs/mesh.md has the derivations.
"""

import math

from starreach.base.rounding import TINY, UNIT
from starreach.jit.compiler import kernel
from starreach.relaxations import lookup
from starreach.relaxations.binary import SIGMOID_BEND, TANH_BEND
from starreach.relaxations.functions import Family, Fn2, quick_tanh, sigmoid
from starreach.relaxations.unary import SLOPE_ERROR, VALUE_ERROR, finite_or_all, image

#: A formula of a few operations on non-negative numbers is multiplied by this, for its rounding.
UPWARD = 1.0 + 4 * SLOPE_ERROR
#: The curvature's bound on a gap is compared with the others only above this, for speed.
SMALL_GAP = 0.02


@kernel
def slope_range(f: int, l: float, u: float, p: float, q: float) -> tuple[float, float]:
    """Bound every difference quotient of f on [l, u].

    The slope is monotone between the function's breaks, so its extremes are at the ends of the
    range or on one side of a break.
    """
    family = lookup.family(f)
    first, last = lookup.breaks(f, l, u, p, q)
    if family == Family.STAIRS or math.isnan(first) or not lookup.defined(f, l, u, p, q):
        return -math.inf, math.inf
    low = high = total = lookup.slope(f, u, p, q)
    if family == Family.SMOOTH:
        rate = lookup.slope(f, l, p, q)
        low, high, total = min(low, rate), max(high, rate), total + rate
    for at in (first, last):
        if l < at < u or (at == l and family == Family.SMOOTH):
            before = lookup.slope(f, at, p, q)
            after = lookup.slope(f, at + (2 * UNIT * abs(at) + TINY), p, q)
            low, high = min(low, before, after), max(high, before, after)
            total += before + after
    if family == Family.LINEAR:
        return low, high
    # A NaN makes `total` one too, whatever min and max did with it.
    error = SLOPE_ERROR * max(-low, high) + lookup.absolute_error(f) + TINY * (1 + abs(p))
    return finite_or_all(low - error, high + error + 0.0 * total)


@kernel
def image_width(f: int, l: float, u: float, p: float, q: float) -> float:
    low, high = image(f, l, u, p, q)
    return (high - low) * UPWARD


@kernel
def interpolation_gap(
    f: int, l: float, u: float, variance: float, p: float, q: float
) -> tuple[float, float]:
    """Bound how far f(Σ wᵢxᵢ) can be below and above Σ wᵢf(xᵢ), for weights that sum to 1.

    Args:
        f: The function's code.
        l: A lower bound on the points xᵢ.
        u: An upper bound on them.
        variance: An upper bound on their variance under the weights.
        p: The function's first parameter.
        q: Its second.
    """
    if not lookup.defined(f, l, u, p, q):
        return math.inf, math.inf
    least, most = lookup.curvature(f, l, u, p, q)
    # TINY stands for a curvature that has underflowed.
    below = (max(most, 0.0) + TINY) * (variance + TINY) * (UPWARD / 2)
    above = (max(-least, 0.0) + TINY) * (variance + TINY) * (UPWARD / 2)
    if below + above < SMALL_GAP:
        return below, above
    low, high = slope_range(f, l, u, p, q)
    other = min(
        (high - low) * math.sqrt(variance + TINY) * (UPWARD / 2), image_width(f, l, u, p, q)
    )
    first, last = lookup.breaks(f, l, u, p, q)
    if lookup.family(f) == Family.LINEAR and not (l < first < last < u):  # There is one kink.
        if lookup.slope(f, u, p, q) == high:
            above = 0.0
        else:
            below = 0.0
    return below if below < other else other, above if above < other else other


@kernel
def product_curvature(
    f: int, xl: float, xu: float, yl: float, yu: float
) -> tuple[float, float, float]:
    """Bound |∂²/∂x²|, |∂²/∂x∂y| and |∂²/∂y²| of S(x)·T(y), of the product family, on a box."""
    if f == Fn2.PRODUCT:
        return 0.0, 1.0, 0.0
    low, high = sigmoid(xl), sigmoid(xu)
    nearest = min(max(0.5, low), high)
    s0, s1 = high + VALUE_ERROR, nearest * (1.0 - nearest) + VALUE_ERROR
    s2 = min(s1 * (max(1.0 - 2.0 * low, 2.0 * high - 1.0) + VALUE_ERROR), SIGMOID_BEND)
    if f == Fn2.GATE:
        return s2 * max(-yl, yu), s1, 0.0
    low, high = quick_tanh(yl), quick_tanh(yu)
    nearest = min(max(0.0, low), high)
    t0, t1 = max(-low, high) + VALUE_ERROR, 1.0 - nearest * nearest + VALUE_ERROR
    return s2 * t0, s1 * t1, s0 * min(2.0 * t0 * t1, TANH_BEND)
