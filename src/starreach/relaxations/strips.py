"""One narrow strip for any function: low ≤ f(x, y) − a·x − b·y ≤ high over a region.

Kernels take a function as a *code*: an `Fn`, or TWO + an `Fn2`.
"""

from starreach.base.arrays import Floats
from starreach.base.jit import kernel
from starreach.relaxations import curves, products
from starreach.relaxations.curves import chord_slope
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.polygon import Region
from starreach.relaxations.products import slopes_and_image

TWO = 64


def code(function: Fn | Fn2) -> int:
    return int(function) + (TWO if isinstance(function, Fn2) else 0)


@kernel
def value(f: int, x: float, y: float, p: float, q: float) -> float:
    return curves.value(f, x, p, q) if f < TWO else products.value(f - TWO, x, y)


@kernel
def residual(
    f: int, region: Region, a: float, b: float, p: float, q: float, work: Floats
) -> tuple[float, float]:
    """Bounds on f − a·x − b·y. A function of one variable ignores b, which must be 0."""
    if f < TWO:
        return curves.residual(f, region[0], region[1], a, p, q)
    return products.residual(f - TWO, region, a, b, work)


@kernel
def narrow_strip(
    f: int, region: Region, p: float, q: float, work: Floats
) -> tuple[float, float, float, float, float, float]:
    """(a, b, low, high), then an interval around f. The strip is never wider than the interval."""
    if f < TWO:
        a, b = chord_slope(f, region[0], region[1], p, q), 0.0
        lower, upper = curves.image(f, region[0], region[1], p, q)
    else:
        a, b, lower, upper = slopes_and_image(f - TWO, region, work)
    low, high = residual(f, region, a, b, p, q, work)
    if not high - low < upper - lower:
        return 0.0, 0.0, lower, upper, lower, upper
    return a, b, low, high, lower, upper
