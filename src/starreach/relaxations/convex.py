"""Planes around max(x, y) and √(x² + y²). docs/relaxations.md has the derivations.

Each is convex, so its residual is largest at a corner of the region. Each is also above the linear
function that any of its subgradients gives, and that is least at a corner.
"""

import math

from starreach.base.arrays import Floats
from starreach.base.rounding import TINY
from starreach.jit.compiler import kernel
from starreach.relaxations.functions import Fn2
from starreach.relaxations.lookup import tangent
from starreach.relaxations.outline import CORNERS, X, Y, outline
from starreach.relaxations.polygon import PreActivationBounds
from starreach.relaxations.unary import VALUE_ERROR, finite_or_all


@kernel
def _least(path: Floats, a: float, b: float) -> float:
    """The least a·x + b·y at a corner."""
    least = math.inf
    for k in range(CORNERS):
        least = min(least, a * path[k, X] + b * path[k, Y])
    return least


@kernel
def _nearest_direction(path: Floats, a: float, b: float) -> tuple[float, float]:
    """The direction of the point of the path where √(x² + y²) − a·x − b·y is least: a guess."""
    best, best_a, best_b = math.inf, 0.0, 0.0
    for k in range(CORNERS):
        x, y = path[k, X], path[k, Y]
        length, ex, ey = tangent(
            Fn2.HYPOT, path[(k + 1) % CORNERS, X] - x, path[(k + 1) % CORNERS, Y] - y
        )
        # At t from the foot of the line, which is h from 0, the norm's slope is t/√(t² + h²).
        wanted, h = a * ex + b * ey, abs(x * ey - y * ex)
        if abs(wanted) < 1:
            t = h * wanted / math.sqrt(1.0 - wanted * wanted)
            step = min(max(t - (x * ex + y * ey), 0.0), length)
            x, y = x + step * ex, y + step * ey
        norm, along_x, along_y = tangent(Fn2.HYPOT, x, y)
        if norm - a * x - b * y < best:
            best, best_a, best_b = norm - a * x - b * y, along_x, along_y
    return best_a, best_b


@kernel
def residual(
    f: int, region: PreActivationBounds, a: float, b: float, path: Floats
) -> tuple[float, float]:
    """Bounds on f(x, y) − a·x − b·y over the region."""
    off_x, off_y = outline(region, path)
    size_x, size_y, high = (
        abs(region.xl) + abs(region.xu),
        abs(region.yl) + abs(region.yu),
        -math.inf,
    )
    for k in range(CORNERS):
        x, y = path[k, X], path[k, Y]
        size_x, size_y = max(size_x, abs(x)), max(size_y, abs(y))
        high = max(high, tangent(f, x, y)[0] - a * x - b * y)
    if f == Fn2.MAXIMUM:
        share = min(max(a, 0.0), 1.0)
        subgradients = (0.0, 1.0), (1.0, 0.0), (share, 1.0 - share)
    else:
        shrink = max(tangent(f, a, b)[0], 1.0)
        subgradients = (0.0, 0.0), (a / shrink, b / shrink), _nearest_direction(path, a, b)
    low = -math.inf
    for along_x, along_y in subgradients:
        low = max(low, _least(path, along_x - a, along_y - b))
    error = (1 + abs(a)) * (VALUE_ERROR * size_x + off_x + TINY)
    error += (1 + abs(b)) * (VALUE_ERROR * size_y + off_y + TINY)
    # An overflow or a NaN above shows in these sizes, whatever min and max did with it.
    error += 0.0 * (4 * ((1 + abs(a)) * size_x + (1 + abs(b)) * size_y))
    return finite_or_all(low - error, high + error)


@kernel
def slopes_and_image(
    f: int, region: PreActivationBounds, path: Floats
) -> tuple[float, float, float, float]:
    """Slopes (a, b) that make the residual narrow, and an interval around f's values."""
    xl, xu, yl, yu = region.xl, region.xu, region.yl, region.yu
    outline(region, path)
    if f == Fn2.MAXIMUM:
        ahead, behind = max(-_least(path, -1.0, 1.0), 0.0), max(-_least(path, 1.0, -1.0), 0.0)
        a = ahead / (ahead + behind) if behind > 0 else 1.0
        return a, 1.0 - a, max(xl, yl), max(xu, yu)
    # From c − v to c + v, the norm has the chord of c / (its mean at the two ends).
    mean, a, b = 0.0, 0.0, 0.0
    for k in range(CORNERS // 2):
        x0, y0 = path[k, X] / 2, path[k, Y] / 2
        x1, y1 = path[k + CORNERS // 2, X] / 2, path[k + CORNERS // 2, Y] / 2
        here = tangent(f, x0, y0)[0] + tangent(f, x1, y1)[0]
        if here > mean:
            mean, a, b = here, (x0 + x1) / here, (y0 + y1) / here
    lower, upper = residual(f, region, 0.0, 0.0, path)
    # The box's nearest point keeps a small norm away from 0, where the path's error would not.
    nearest = tangent(f, max(xl, -xu, 0.0), max(yl, -yu, 0.0))[0]
    return a, b, max(lower, nearest * (1 - VALUE_ERROR) - TINY, 0.0), upper
