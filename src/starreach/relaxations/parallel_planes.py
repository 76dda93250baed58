"""One narrow strip for any function: low ≤ f(x, y) − a·x − b·y ≤ high over a region.

Kernels take a function as its code: the integer of an `Fn` or an `Fn2`.
"""

import math

from starreach.base.arrays import Floats
from starreach.jit.compiler import kernel
from starreach.relaxations import convex, lookup, narrow, products
from starreach.relaxations import unary as curves
from starreach.relaxations.functions import Family, Fn2
from starreach.relaxations.polygon import PreActivationBounds


@kernel
def residual(
    f: int, region: PreActivationBounds, a: float, b: float, p: float, q: float, work: Floats
) -> tuple[float, float]:
    """Bounds on f − a·x − b·y. A function of one variable ignores b, which must be 0."""
    family = lookup.family(f)
    if family == Family.PRODUCT:
        return products.residual(f, region, a, b, work)
    if family == Family.CONVEX:
        return convex.residual(f, region, a, b, work)
    return curves.residual(f, region.xl, region.xu, a, p, q)


@kernel
def narrow_relaxation(
    f: int, region: PreActivationBounds, p: float, q: float, work: Floats
) -> tuple[float, float, float, float, float, float]:
    """(a, b, low, high), then an interval around f. The strip is never wider than the interval."""
    a = b = low = high = lower = upper = math.nan
    if f == Fn2.GATE or f == Fn2.GATE_TANH:
        a, b, low, high, lower, upper = narrow.gate_strip(f, region, work)
    if math.isnan(a):
        family = lookup.family(f)
        if family != Family.PRODUCT and family != Family.CONVEX:
            a, b = curves.chord_slope(f, region.xl, region.xu, p, q), 0.0
            lower, upper = curves.image(f, region.xl, region.xu, p, q)
        elif not math.isfinite(region.xl + region.xu + region.yl + region.yu):
            a, b, lower, upper = 0.0, 0.0, -math.inf, math.inf
        elif family == Family.PRODUCT:
            a, b, lower, upper = products.slopes_and_image(f, region)
        else:
            a, b, lower, upper = convex.slopes_and_image(f, region, work)
        low, high = residual(f, region, a, b, p, q, work)
    if not high - low < upper - lower:
        return 0.0, 0.0, lower, upper, lower, upper
    return a, b, low, high, lower, upper
