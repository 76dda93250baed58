"""Fast relaxations of σ(x)·y and σ(x)·tanh(y) on narrow pre-activation bounds.

Most gates of a recurrent network are narrow, and these bounds take only one exponential for each
factor. Wide ones are left to `binary`, whose notation this module shares. docs/relaxations.md has
the derivations, and docs/rounding.md counts each constant.
"""

import math

from starreach.base.arrays import Floats
from starreach.base.rounding import TINY, UNIT
from starreach.jit.compiler import kernel
from starreach.relaxations.binary import (
    CORNERS,
    SIGMOID_BEND,
    TANH_BEND,
    X,
    Y,
    inner_extreme,
    outline,
    secant,
    times,
)
from starreach.relaxations.functions import Fn2, quick_tanh, sigmoid
from starreach.relaxations.polygon import PreActivationBounds
from starreach.relaxations.unary import VALUE_ERROR, finite_or_all

#: The widest step from the centre, in tanh's argument; σ(x) counts as tanh(x/2).
MAX_STEP = 0.6
#: Edges are cut into parts until the parabolas' error is within this share of the planes' gap.
TOLERANCE = 0.0002
MAX_PARTS = 6

# Error constants, which docs/rounding.md counts.
#: A parabola through −1, 0 and 1 errs by |t³ − t|/6 ≤ 0.06416 times the third derivative.
PARABOLA_ERROR = 0.0642
#: The addition formulas take the errors of σ and tanh at the centre to 290 roundings in all.
FACTOR_ERROR = 4 * VALUE_ERROR
#: Times d¹¹, the continued fraction's tail: 1/(945·10395), magnified 11-fold by the two formulas.
TAIL_ERROR = 2e-6
# Rows of the workspace after the corners, with a column for each edge: where it starts, seen from
# the centre, how far it goes, and the residual's range along it.
FROM_X, FROM_Y, ALONG_X, ALONG_Y, LEAST, MOST = range(CORNERS, CORNERS + 6)
#: The least and greatest S, and the least and greatest T.
Ends = tuple[float, float, float, float]


@kernel
def _factors(
    squashed: bool, s: float, t: float, dx: float, dy: float
) -> tuple[float, float, float, float]:
    """Compute S and T at (dx, dy) from where they are s and t, each as numerator and denominator.

    These are the addition formulas, with tanh d from five terms of Lambert's continued fraction. T
    is tanh if `squashed`, and otherwise the identity.
    """
    d, dd = dx / 2, dx * dx / 4
    top, bottom = d * (945.0 + dd * (105.0 + dd)), 945.0 + dd * (420.0 + 15.0 * dd)
    s_top, s_bottom = s * (bottom + top), bottom + (2.0 * s - 1.0) * top
    dd = dy * dy
    top, bottom = dy * (945.0 + dd * (105.0 + dd)), 945.0 + dd * (420.0 + 15.0 * dd)
    return (
        s_top,
        s_bottom,
        t * bottom + top if squashed else t + dy,
        bottom + t * top if squashed else 1.0,
    )


@kernel
def _edge_range(
    squashed: bool, s: float, t: float, a: float, b: float, parts: int, third: float, work: Floats
) -> tuple[float, float]:
    """Bound S·T − a·dx − b·dy along the edges, by a parabola through three points of each part.

    Args:
        squashed: Whether T is tanh.
        s: S at the centre.
        t: T at the centre.
        a: The slope in x.
        b: The slope in y.
        parts: How many equal parts each edge is cut into.
        third: A bound on the third derivative, for a parameter that runs from −1 to 1 along a part.
        work: The workspace, with the edges in its rows from FROM_X on.
    """
    low, high = math.inf, -math.inf
    for part in range(parts):
        first, step = part / parts, 0.5 / parts
        # All edges go through this at once, in vector registers.
        for k in range(work.shape[1]):
            start = middle = end = 0.0
            for point in range(3):
                dx = work[FROM_X, k] + (first + point * step) * work[ALONG_X, k]
                dy = work[FROM_Y, k] + (first + point * step) * work[ALONG_Y, k]
                s_top, s_bottom, t_top, t_bottom = _factors(squashed, s, t, dx, dy)
                g = s_top * t_top / (s_bottom * t_bottom) - a * dx - b * dy
                start, middle, end = middle, end, g
            rise, bend = (end - start) / 2, start + end - 2.0 * middle
            vertex = middle - rise * (rise / bend) / 2 if abs(rise) < abs(bend) else middle
            least, most = min(start, end), max(start, end)
            # The parabola is exact at the ends, so an extreme that is surely there costs nothing.
            steep = abs(rise) - third / 3
            work[LEAST, k] = least if steep >= bend else min(least, vertex) - PARABOLA_ERROR * third
            work[MOST, k] = most if steep >= -bend else max(most, vertex) + PARABOLA_ERROR * third
        for k in range(CORNERS):
            low, high = min(low, work[LEAST, k]), max(high, work[MOST, k])
    return low, high


@kernel
def _inner_gain(
    s: float, t: float, a: float, b: float, ends: Ends, loose: float, twist: float
) -> float:
    """Bound how far an extreme of the residual of σ·tanh in the box passes its central value.

    The result is NaN if there can be no extreme, and infinite unless the Hessian is definite all
    over the box. `ends` is within `loose` of the factors' ranges, and `twist` bounds the mixed
    derivative.
    """
    s0, s1, t0, t1 = ends
    s_most, t_most = s1 + loose, max(-t0, t1) + loose
    square = t_most * t_most
    # The determinant has the sign of this, which rises with σ and with tanh².
    if 2.0 * (2.0 * s_most - 1.0) * square <= (1.0 - s_most) * (1.0 - square):
        return math.nan
    t_least = max(max(t0, -t1) - loose, 0.0)
    s_bend = min(s0 * (1.0 - s0) * (2.0 * s0 - 1.0), s1 * (1.0 - s1) * (2.0 * s1 - 1.0))
    t_bend = 2.0 * min(t_least * (1.0 - t_least * t_least), t_most * (1.0 - square))
    xx, yy = (s_bend - 2 * loose) * t_least, (s0 - loose) * (t_bend - loose)
    # The margin of 1.001 keeps the determinant's cancellation under 0.501 / ½.
    if not (xx > 0 and xx * yy > 1.001 * twist * twist):
        return math.inf
    gx, gy = abs(s * (1.0 - s) * t - a) + loose, abs(s * (1.0 - t * t) - b) + loose
    return 0.501 * (yy * gx * gx + 2.0 * twist * gx * gy + xx * gy * gy) / (xx * yy - twist * twist)


@kernel
def relax_narrow_gate(
    f: int, bounds: PreActivationBounds, work: Floats
) -> tuple[float, float, float, float, float, float]:
    """Relax a gate as `elementwise.parallel_relaxation` does, or give NaN if it is too wide."""
    nan, squashed = math.nan, f == Fn2.GATE_TANH
    x, y = bounds.xl / 2 + bounds.xu / 2, bounds.yl / 2 + bounds.yu / 2
    rx, ry = max(bounds.xu - x, x - bounds.xl), max(bounds.yu - y, y - bounds.yl)
    if not (rx < 2 * MAX_STEP and ry < (MAX_STEP if squashed else 1e50) and abs(x) + abs(y) < 1e50):
        return nan, nan, nan, nan, nan, nan
    s, t = sigmoid(x), quick_tanh(y) if squashed else y
    off_x, off_y = outline(bounds, work)
    long_x = long_y = 0.0
    for k in range(CORNERS):
        dx, dy = work[(k + 1) % CORNERS, X] - work[k, X], work[(k + 1) % CORNERS, Y] - work[k, Y]
        work[FROM_X, k], work[FROM_Y, k] = work[k, X] - x, work[k, Y] - y
        work[ALONG_X, k], work[ALONG_Y, k] = dx, dy
        rx, ry = max(rx, abs(work[FROM_X, k])), max(ry, abs(work[FROM_Y, k]))
        long_x, long_y = max(long_x, abs(dx)), max(long_y, abs(dy))
    # A point along an edge is off by up to 12 roundings of the half-width.
    off_x, off_y = off_x + 16 * UNIT * rx + TINY, off_y + 16 * UNIT * ry + TINY
    rx, ry = rx + off_x, ry + off_y
    d = max(rx / 2, ry if squashed else 0.0)
    if not (d < MAX_STEP and ry < 1e50):
        return nan, nan, nan, nan, nan, nan

    s_top, s_bottom, t_top, t_bottom = _factors(squashed, s, t, -rx, -ry)
    s0, t0 = s_top / s_bottom, t_top / t_bottom
    s_top, s_bottom, t_top, t_bottom = _factors(squashed, s, t, rx, ry)
    s1, t1 = s_top / s_bottom, t_top / t_bottom
    a = (t0 + t1) / 2 * secant(-rx, rx, s0, s1, s * (1.0 - s))
    b = (s0 + s1) / 2 * (secant(-ry, ry, t0, t1, 1.0 - t * t) if squashed else 1.0)
    # The error of S relative to s1, plus that of T.
    cube = d * d * d
    loose, t_size = FACTOR_ERROR + TAIL_ERROR * cube * cube * cube * d * d, max(-t0, t1)
    value_error = (s1 * loose + TINY) * (1.0 if squashed else t_size) + TINY
    lower, upper = times(s0, s1, t0, t1)

    # The greatest S′ and T′ over the box. Higher derivatives are multiples of these.
    s_near, t_near = min(max(0.5, s0), s1), min(max(0.0, t0), t1)
    s_rate = s_near * (1.0 - s_near) + loose
    t_rate = 1.0 - t_near * t_near + 2 * loose if squashed else 1.0
    t_size += loose * (1.0 if squashed else t_size)
    s_tilt = max(1.0 - 2.0 * s0, 2.0 * s1 - 1.0) + 2 * loose
    hx, hy = long_x / 2, long_y / 2
    third = s_rate * hx * hx * (t_size * hx + 3.0 * s_tilt * t_rate * hy)
    if squashed:
        twist = (s1 + loose) * max(2.0, 6.0 * t_size * t_size - 2.0)
        third += t_rate * hy * hy * (6.0 * s_rate * t_size * hx + twist * hy)
    # Parabolas magnify an error in their points 1.25-fold.
    error = 2 * value_error + VALUE_ERROR * (abs(a) * (abs(x) + rx) + abs(b) * (abs(y) + ry))
    error += 3 * ((abs(a) + t_size) * off_x + (abs(b) + 1.0) * off_y)
    parts, remainder = 1, PARABOLA_ERROR * third
    while True:
        low, high = _edge_range(squashed, s, t, a, b, parts, third / (parts * parts * parts), work)
        allowed, needed = TOLERANCE * (high - low) + error, parts
        while needed <= MAX_PARTS and remainder > allowed * (needed * needed * needed):
            needed += 1
        if needed > MAX_PARTS:
            return nan, nan, nan, nan, nan, nan
        if needed == parts:
            break
        parts = needed
    shift = a * x + b * y
    low, high = low - shift - error, high - shift + error

    if squashed:
        gain = _inner_gain(s, t, a, b, (s0, s1, t0, t1), loose, s_rate * t_rate)
        p, q = bounds.kx * x, bounds.ky * y
        if gain <= allowed and bounds.sl <= p + q <= bounds.su and bounds.dl <= p - q <= bounds.du:
            inner = s * t - shift + math.copysign(gain + error, t)
        else:
            inner = gain if math.isnan(gain) else inner_extreme(bounds, a, b)
        if not math.isnan(inner):
            low, high = min(low, inner), max(high, inner)
    low, high = finite_or_all(low, high)
    return a, b, low, high, lower - value_error, upper + value_error


@kernel
def taylor_relaxation(
    f: int, x: float, rx: float, y: float, ry: float
) -> tuple[float, float, float, float]:
    """Relax a gate by its tangent plane at (x, y), with Taylor's bound on the remainder.

    It needs only the half-widths rx and ry of a box, which must be under ½.

    Returns:
        (v, a, b, e) with |f(x + dx, y + dy) − v − a·dx − b·dy| ≤ e throughout the box.
    """
    squashed = f == Fn2.GATE_TANH
    s, t = sigmoid(x), quick_tanh(y) if squashed else y
    a, b = s * (1.0 - s) * t, s * (1.0 - t * t) if squashed else s
    size = 1.0 if squashed else abs(y) + ry
    # |σ″| ≤ σ′ and |tanh″| ≤ 2·tanh′, so over the box these grow by under e^rx and e^(2·ry).
    s_rate = (s * (1.0 - s) + VALUE_ERROR) * (1.0 + 2.0 * rx)
    t_rate = (1.0 - t * t + VALUE_ERROR) * (1.0 + 4.0 * ry) if squashed else 1.0
    second = min(s_rate, SIGMOID_BEND) * size * rx * rx + 2.0 * s_rate * t_rate * rx * ry
    if squashed:
        second += min(2.0 * t_rate, TANH_BEND) * ry * ry
    rounding = VALUE_ERROR * ((1.0 + rx) * size + 2.0 * ry) + TINY * (1.0 + size)
    return s * t, a, b, second * (0.5 + VALUE_ERROR) + rounding
