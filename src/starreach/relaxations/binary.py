"""Sound bounds on the residual g = f(x, y) − a·x − b·y of the functions of two variables.

The operands lie in an octagon, their `PreActivationBounds`, whose corners `outline` finds.

- The convex family is max(x, y) and √(x² + y²). There g is largest at a corner. It is also above
  the linear function that any subgradient gives, which is least at a corner.
- The product family is S(x)·T(y), with S the identity or σ and T the identity or tanh. These are
  the gates of an LSTM or a GRU. There g has its extremes on the edges, or at one point inside.

Kernels cannot allocate, so each takes scratch space of the shape WORKSPACE, as `work` or `path`.
docs/relaxations.md has the derivations, and docs/rounding.md counts each constant.
"""

import math

from starreach.base.arrays import Floats
from starreach.base.rounding import TINY, UNIT
from starreach.jit.compiler import kernel
from starreach.relaxations.functions import Fn2, quick_tanh, sigmoid
from starreach.relaxations.lookup import tangent
from starreach.relaxations.polygon import (
    DL,
    DU,
    KX,
    KY,
    SL,
    SU,
    XL,
    XU,
    YL,
    YU,
    PreActivationBounds,
)
from starreach.relaxations.unary import VALUE_ERROR, finite_or_all

#: A path has a row for each corner, anticlockwise, so corner k + 4 is opposite corner k.
CORNERS = 8
X, Y = range(2)
#: The most points at which the edges are evaluated.
MAX_POINTS = 48
# Columns of the workspace after X and Y: a point's factors and residual, and a queue of segments.
S, T, G, START, END = range(2, 7)
WORKSPACE = (2 * MAX_POINTS, CORNERS)

# Tuning values, which cannot affect soundness.
#: Edges are bisected until the bound is within this share of the residual's sampled width.
TOLERANCE = 0.004
#: Nor is an edge bisected for less than this.
NEGLIGIBLE = 1e-12

# Rounding constants, which docs/rounding.md counts.
#: Relative to the scaled operands' size. Tightening the sides takes under 64 roundings of it.
PAD = 512 * UNIT
#: A second derivative is a polynomial in S and T, which magnifies their errors to 250 roundings.
BEND_ERROR = 16 * VALUE_ERROR
#: ψ and the ends of its root's bracket err by under 40 roundings, so this factor covers them.
BRACKET = 1.0 + 1e-12
#: The root's x and y are under 400 in size, so this covers their logarithms' errors.
PLACE_ERROR = 1e-9
#: The largest |σ″| and |tanh″|, rounded up.
SIGMOID_BEND, TANH_BEND = 0.09622504487, 0.76980035892
#: σ″ is extreme where σ = ½ ± SIGMOID_TURN, and tanh″ where tanh = ±TANH_TURN.
SIGMOID_TURN, TANH_TURN = math.sqrt(1 / 12), math.sqrt(1 / 3)


@kernel
def bounds_at(bounds: Floats, i: int) -> PreActivationBounds:
    """Return row i of an array of pre-activation bounds."""
    r = bounds[i]
    return PreActivationBounds(r[XL], r[XU], r[YL], r[YU], r[KX], r[KY], r[SL], r[SU], r[DL], r[DU])


@kernel
def outline(bounds: PreActivationBounds, path: Floats) -> tuple[float, float]:
    """Write the octagon's corners to `path`, and return how far off they may be in x and in y.

    Each point is where the lines of two neighbouring constraints meet, so the path covers every
    edge even if some constraints are slack. Tightening the constraints first removes overshoot.
    """
    xl, xu, yl, yu, kx, ky, sl, su, dl, du = bounds
    pl, pu, ql, qu = kx * xl, kx * xu, ky * yl, ky * yu
    size = max(abs(pl), abs(pu)) + max(abs(ql), abs(qu))
    # A side that is narrow beside its offset would lose more to rounding than the cuts gain.
    if not 1e-100 < size < min(1e8 * min(pu - pl, qu - ql), 1e100):
        for k in range(CORNERS):
            path[k, X] = xu if k < 2 or k > 5 else xl
            path[k, Y] = yu if k < 4 else yl
        return 0.0, 0.0
    sl, su, dl, du = max(sl, pl + ql), min(su, pu + qu), max(dl, pl - qu), min(du, pu - ql)
    pu = min(pu, (su + du) / 2, su - ql, du + qu)
    pl = max(pl, (sl + dl) / 2, sl - qu, dl + ql)
    qu = min(qu, (su - dl) / 2, su - pl, pu - dl)
    ql = max(ql, (sl - du) / 2, sl - pu, pl - du)
    su = min(su, pu + qu, 2 * pu - dl, 2 * qu + du)
    sl = max(sl, pl + ql, 2 * pl - du, 2 * ql + dl)
    du = min(du, pu - ql, 2 * pu - sl, su - 2 * ql)
    dl = max(dl, pl - qu, 2 * pl - su, sl - 2 * qu)
    pad = PAD * size  # each bound above is a valid consequence, but for its rounding
    pl, ql, sl, dl = pl - pad, ql - pad, sl - pad, dl - pad
    pu, qu, su, du = pu + pad, qu + pad, su + pad, du + pad
    ps = (pu, su - qu, qu + dl, pl, pl, sl - ql, ql + du, pu)
    qs = (su - pu, qu, qu, pl - dl, sl - pl, ql, ql, pu - du)
    for k in range(CORNERS):
        path[k, X], path[k, Y] = ps[k] / kx, qs[k] / ky
    return pad / kx, pad / ky


@kernel
def _least(path: Floats, a: float, b: float) -> float:
    """Return the least a·x + b·y at a corner."""
    least = math.inf
    for k in range(CORNERS):
        least = min(least, a * path[k, X] + b * path[k, Y])
    return least


@kernel
def _nearest_direction(path: Floats, a: float, b: float) -> tuple[float, float]:
    """Guess the direction of the point of the path where √(x² + y²) − a·x − b·y is least."""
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
def convex_residual(
    f: int, bounds: PreActivationBounds, a: float, b: float, path: Floats
) -> tuple[float, float]:
    """Bound f(x, y) − a·x − b·y within the bounds, for f in the convex family."""
    off_x, off_y = outline(bounds, path)
    size_x, size_y, high = (
        abs(bounds.xl) + abs(bounds.xu),
        abs(bounds.yl) + abs(bounds.yu),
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
def convex_slopes_and_image(
    f: int, bounds: PreActivationBounds, path: Floats
) -> tuple[float, float, float, float]:
    """Return slopes a and b that make the residual narrow, and an interval around f."""
    xl, xu, yl, yu = bounds.xl, bounds.xu, bounds.yl, bounds.yu
    outline(bounds, path)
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
    lower, upper = convex_residual(f, bounds, 0.0, 0.0, path)
    # The box's nearest point keeps a small norm away from 0, where the path's error would not.
    nearest = tangent(f, max(xl, -xu, 0.0), max(yl, -yu, 0.0))[0]
    return a, b, max(lower, nearest * (1 - VALUE_ERROR) - TINY, 0.0), upper


@kernel
def _left(f: int, x: float) -> float:
    """Return the factor S(x)."""
    return x if f == Fn2.PRODUCT else sigmoid(x)


@kernel
def _right(f: int, y: float) -> float:
    """Return the factor T(y)."""
    return quick_tanh(y) if f == Fn2.GATE_TANH else y


@kernel
def _value_error(f: int, s: float, t: float) -> float:
    """Bound the error of a computed product whose factors are at most s and t in magnitude."""
    return VALUE_ERROR * s * (1.0 if f == Fn2.GATE_TANH else t) + TINY * (1.0 + t)


@kernel
def times(al: float, au: float, bl: float, bu: float) -> tuple[float, float]:
    """Multiply the intervals [al, au] and [bl, bu], without rounding outward."""
    return min(al * bl, al * bu, au * bl, au * bu), max(al * bl, al * bu, au * bl, au * bu)


@kernel
def _curvature(
    f: int, dx: float, dy: float, s0: float, s1: float, t0: float, t1: float
) -> tuple[float, float]:
    """Bound g″ = S″T·dx² + 2S′T′·dx·dy + ST″·dy² along a segment with the direction (dx, dy).

    S is s0 and s1 at the segment's ends, and T is t0 and t1. Each derivative is a polynomial in
    these, so it lies between its values at the ends and at any turning point between them.
    """
    cross = 2.0 * dx * dy
    if f == Fn2.PRODUCT:
        return cross - VALUE_ERROR * abs(cross), cross + VALUE_ERROR * abs(cross)
    s0, s1, t0, t1 = min(s0, s1), max(s0, s1), min(t0, t1), max(t0, t1)
    v0, v1 = s0 * (1.0 - s0), s1 * (1.0 - s1)
    rate_l, rate_u = min(v0, v1), 0.25 if s0 <= 0.5 <= s1 else max(v0, v1)
    v0, v1 = v0 * (1.0 - 2.0 * s0), v1 * (1.0 - 2.0 * s1)
    bend_l = -SIGMOID_BEND if s0 <= 0.5 + SIGMOID_TURN <= s1 else min(v0, v1)
    bend_u = SIGMOID_BEND if s0 <= 0.5 - SIGMOID_TURN <= s1 else max(v0, v1)
    low, high = times(bend_l, bend_u, t0, t1)
    low, high = low * dx * dx, high * dx * dx
    size = dx * dx * max(-t0, t1) + abs(cross)
    if f == Fn2.GATE_TANH:
        v0, v1 = 1.0 - t0 * t0, 1.0 - t1 * t1
        rate_l *= min(v0, v1)
        rate_u *= 1.0 if t0 <= 0.0 <= t1 else max(v0, v1)
        v0, v1 = -2.0 * t0 * v0, -2.0 * t1 * v1
        bend_l = -TANH_BEND if t0 <= TANH_TURN <= t1 else min(v0, v1)
        bend_u = TANH_BEND if t0 <= -TANH_TURN <= t1 else max(v0, v1)
        bend_l, bend_u = times(bend_l, bend_u, s0, s1)
        low, high = low + bend_l * dy * dy, high + bend_u * dy * dy
        size += dx * dx + dy * dy
    low += min(cross * rate_l, cross * rate_u)
    high += max(cross * rate_l, cross * rate_u)
    return low - BEND_ERROR * size, high + BEND_ERROR * size


@kernel
def _bulge(bend: float, rise: float) -> float:
    """Bound how far g on [0, 1] passes its higher end, if g″ ≥ −bend and |g(1) − g(0)| = rise."""
    excess = bend - 2.0 * rise
    return excess * (excess / bend) * (0.125 + VALUE_ERROR) if excess > 0 else 0.0


@kernel
def inner_extreme(bounds: PreActivationBounds, a: float, b: float) -> float:
    """Bound the one local extreme of σ(x)·tanh(y) − a·x − b·y, or give NaN if it is outside.

    It is a maximum for a > 0 and a minimum for a < 0, at the w = 1 − σ(x) in (0, peak] with ψ(w) =
    w²(1 − w)(1 − b − w) = a². ψ rises on that interval, so bisection brackets the root.
    """
    xl, xu, yl, yu, kx, ky, sl, su, dl, du = bounds
    if a == 0 or not 0 < b < 1 or xu < 0 or (yu < 0 if a > 0 else yl > 0):
        return math.nan
    if abs(a) < 1e-140:
        return math.copysign(math.inf, a)  # a² would underflow
    peak = 4.0 * (1.0 - b) / (6.0 - 3.0 * b + math.sqrt(9.0 * b * b - 4.0 * b + 4.0))
    w0, w1 = max(sigmoid(-xu), abs(a)) / BRACKET, min(sigmoid(-xl), peak) * BRACKET
    below, above = a * a / BRACKET, a * a * BRACKET
    if w0 > w1 or w1 * w1 * (1 - w1) * (1 - b - w1) < below:
        return math.nan
    if w0 * w0 * (1 - w0) * (1 - b - w0) > above:
        return math.nan
    while w1 > w0 * 1.001:
        w = math.sqrt(w0 * w1)
        psi = w * w * (1 - w) * (1 - b - w)
        if psi < below:
            w0 = w
        elif psi > above:
            w1 = w
        else:
            break
    # There eˣ = (1 − w)/w and cosh²y = (1 − w)/b. Both fall as w rises.
    x0, x1 = math.log((1 - w1) / w1), math.log((1 - w0) / w0)
    y0 = math.acosh(max(math.sqrt((1 - w1) / b) / BRACKET, 1.0))
    y1 = math.acosh(max(math.sqrt((1 - w0) / b) * BRACKET, 1.0))
    x, y = (x0 + x1) / 2, math.copysign((y0 + y1) / 2, a)
    rx, ry = (x1 - x0) / 2 + PLACE_ERROR, (y1 - y0) / 2 + PLACE_ERROR
    p, q, doubt = kx * x, ky * y, 2.0 * (kx * rx + ky * ry)
    if y + ry < yl or y - ry > yu or p + q + doubt < sl or p + q - doubt > su:
        return math.nan
    if p - q + doubt < dl or p - q - doubt > du:
        return math.nan
    # The gradient vanishes at the extreme, so the distance to it enters only squared.
    gap = (SIGMOID_BEND * rx * rx + 0.5 * rx * ry + TANH_BEND * ry * ry) / 2
    gap += VALUE_ERROR * (1.0 + abs(a * x) + abs(b * y))
    if not math.isfinite(gap):
        return math.copysign(math.inf, a)
    return sigmoid(x) * math.tanh(y) - a * x - b * y + math.copysign(gap, a)


@kernel
def _edge_residual(f: int, work: Floats, a: float, b: float) -> tuple[float, float]:
    """Bound g along the closed path in `work`, up to the error of evaluating g.

    Each segment is bounded by its ends and its curvature. One whose bound is not yet within
    TOLERANCE of the values seen is bisected, and its halves join a queue.
    """
    seen_low, seen_high, queued = math.inf, -math.inf, 0
    for k in range(CORNERS):
        x, y = work[k, X], work[k, Y]
        work[k, S] = work[k - 1, S] if k and x == work[k - 1, X] else _left(f, x)
        work[k, T] = work[k - 1, T] if k and y == work[k - 1, Y] else _right(f, y)
        g = work[k, G] = work[k, S] * work[k, T] - a * x - b * y
        seen_low, seen_high = min(seen_low, g), max(seen_high, g)
        if x != work[(k + 1) % CORNERS, X] or y != work[(k + 1) % CORNERS, Y]:
            work[queued, START], work[queued, END] = k, (k + 1) % CORNERS
            queued += 1
    low, high, points, done = seen_low, seen_high, CORNERS, 0
    while done < queued:
        i, j = int(work[done, START]), int(work[done, END])
        done += 1
        dx, dy = work[j, X] - work[i, X], work[j, Y] - work[i, Y]
        bend_l, bend_u = _curvature(f, dx, dy, work[i, S], work[j, S], work[i, T], work[j, T])
        if not math.isfinite(bend_u - bend_l):
            return -math.inf, math.inf
        rise = abs(work[j, G] - work[i, G])
        bottom = min(work[i, G], work[j, G]) - _bulge(bend_u, rise)
        top = max(work[i, G], work[j, G]) + _bulge(-bend_l, rise)
        allowed = TOLERANCE * (seen_high - seen_low) + NEGLIGIBLE
        settled = bottom >= seen_low - allowed and top <= seen_high + allowed
        if settled or points == MAX_POINTS or f == Fn2.PRODUCT:
            low, high = min(low, bottom), max(high, top)
            continue
        x, y = work[i, X] + dx / 2, work[i, Y] + dy / 2
        work[points, X], work[points, Y] = x, y
        work[points, S] = _left(f, x) if dx != 0 else work[i, S]
        work[points, T] = _right(f, y) if dy != 0 else work[i, T]
        g = work[points, G] = work[points, S] * work[points, T] - a * x - b * y
        seen_low, seen_high = min(seen_low, g), max(seen_high, g)
        work[queued, START], work[queued, END] = i, points
        work[queued + 1, START], work[queued + 1, END] = points, j
        queued += 2
        points += 1
    return low, high


@kernel
def product_residual(
    f: int, bounds: PreActivationBounds, a: float, b: float, work: Floats
) -> tuple[float, float]:
    """Bound f(x, y) − a·x − b·y within the bounds, for f in the product family."""
    off_x, off_y = outline(bounds, work)
    size_x, size_y = abs(bounds.xl) + abs(bounds.xu), abs(bounds.yl) + abs(bounds.yu)
    for k in range(CORNERS):
        size_x, size_y = max(size_x, abs(work[k, X])), max(size_y, abs(work[k, Y]))
    # Each bisection moves a point off its segment by up to two roundings.
    off_x += 4 * MAX_POINTS * UNIT * size_x + TINY
    off_y += 4 * MAX_POINTS * UNIT * size_y + TINY
    s = size_x + off_x if f == Fn2.PRODUCT else 1.0
    t = 1.0 if f == Fn2.GATE_TANH else size_y + off_y
    error = VALUE_ERROR * (abs(a) * size_x + abs(b) * size_y) + abs(a) * off_x + abs(b) * off_y
    low, high = _edge_residual(f, work, a, b)
    error += _value_error(f, s, t) + t * off_x + s * off_y
    if f == Fn2.GATE_TANH:
        inner = inner_extreme(bounds, a, b)
        if not math.isnan(inner):
            low, high = min(low, inner), max(high, inner)
    # An overflow or a NaN in g shows in these sizes, whatever min and max did with it.
    error += 0.0 * (4 * (s * t + abs(a) * size_x + abs(b) * size_y))
    return finite_or_all(low - error, high + error)


@kernel
def secant(u0: float, u1: float, v0: float, v1: float, tangent: float) -> float:
    """Return the slope from (u0, v0) to (u1, v1), or `tangent` if they are too close for that."""
    return (v1 - v0) / (u1 - u0) if u1 - u0 > 1e-6 else tangent


@kernel
def product_slopes_and_image(
    f: int, bounds: PreActivationBounds
) -> tuple[float, float, float, float]:
    """Return slopes a and b that make the residual narrow, and an interval around f."""
    xl, xu, yl, yu = bounds.xl, bounds.xu, bounds.yl, bounds.yu
    s0, s1, t0, t1 = _left(f, xl), _left(f, xu), _right(f, yl), _right(f, yu)
    s, t = s0 / 2 + s1 / 2, t0 / 2 + t1 / 2
    a = t * (1.0 if f == Fn2.PRODUCT else secant(xl, xu, s0, s1, s * (1.0 - s)))
    b = s * (secant(yl, yu, t0, t1, 1.0 - t * t) if f == Fn2.GATE_TANH else 1.0)
    low, high = times(s0, s1, t0, t1)
    error = _value_error(f, max(abs(s0), abs(s1)), max(abs(t0), abs(t1)))
    low, high = finite_or_all(low - error, high + error)
    return a, b, low, high
