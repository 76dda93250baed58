"""Linear relaxations of one element of any elementwise function, for kernels.

A zonotope needs parallel planes, which `parallel_relaxation` gives. DeepPoly can use one plane
under the function and another over it. Their slopes come from the convex hull of sampled values, as
Prover's come from an LP over samples (Ryou, Chen, Balunović, Singh, Dan and Vechev, "Scalable
Polyhedral Verification of Recurrent Neural Networks", CAV 2021). All offsets come from `residual`,
which makes any slopes sound.

The kernels share these arguments: f is the integer code of an `Fn` or an `Fn2`, p and q are its
parameters, and `work` and `samples` are scratch space of the shapes WORKSPACE and SAMPLE_SPACE. A
`sign` of 1 means the upper side of a relaxation, and −1 the lower.
"""

import math

from starreach.base.arrays import Floats
from starreach.jit.compiler import kernel
from starreach.relaxations import binary, lookup, narrow_gates, unary
from starreach.relaxations.binary import CORNERS, X, Y, outline
from starreach.relaxations.functions import TWO, Family, Fn2
from starreach.relaxations.lookup import tangent, value
from starreach.relaxations.polygon import HIGH, LOW, SLOPE, PreActivationBounds


@kernel
def residual(
    f: int, bounds: PreActivationBounds, a: float, b: float, p: float, q: float, work: Floats
) -> tuple[float, float]:
    """Bound f − a·x − b·y within the bounds. For a function of one variable, b must be 0."""
    family = lookup.family(f)
    if family == Family.PRODUCT:
        return binary.product_residual(f, bounds, a, b, work)
    if family == Family.CONVEX:
        return binary.convex_residual(f, bounds, a, b, work)
    return unary.residual(f, bounds.xl, bounds.xu, a, p, q)


@kernel
def parallel_relaxation(
    f: int, bounds: PreActivationBounds, p: float, q: float, work: Floats
) -> tuple[float, float, float, float, float, float]:
    """Relax f between parallel planes, which are never further apart than its interval is wide.

    Returns:
        (a, b, low, high) of the relaxation, and then the lower and upper bounds on f.
    """
    a = b = low = high = lower = upper = math.nan
    if f == Fn2.GATE or f == Fn2.GATE_TANH:
        a, b, low, high, lower, upper = narrow_gates.relax_narrow_gate(f, bounds, work)
    if math.isnan(a):
        family = lookup.family(f)
        if family != Family.PRODUCT and family != Family.CONVEX:
            a, b = unary.chord_slope(f, bounds.xl, bounds.xu, p, q), 0.0
            lower, upper = unary.image(f, bounds.xl, bounds.xu, p, q)
        elif not math.isfinite(bounds.xl + bounds.xu + bounds.yl + bounds.yu):
            a, b, lower, upper = 0.0, 0.0, -math.inf, math.inf
        elif family == Family.PRODUCT:
            a, b, lower, upper = binary.product_slopes_and_image(f, bounds)
        else:
            a, b, lower, upper = binary.convex_slopes_and_image(f, bounds, work)
        low, high = residual(f, bounds, a, b, p, q, work)
    if not high - low < upper - lower:
        return 0.0, 0.0, lower, upper, lower, upper
    return a, b, low, high, lower, upper


#: A function of two variables is sampled at the corners, the middles of the edges, points halfway
#: in, and last the centre.
SAMPLES = 3 * CORNERS + 1
#: The column of a sample's residual, after X and Y, and the shape of an array of samples.
G, SAMPLE_SPACE = 2, (SAMPLES, 3)

# These tuning values choose slopes, and cannot affect soundness.
#: A plane tilts from the parallel relaxation by about this many times that one's width, at most.
#: Across thin bounds the hull is very steep, and steep planes magnify the operands' own errors.
TILT = 2.0
#: A tilted plane is kept only if it gains this share of the parallel relaxation's width.
LEAST_GAIN = 0.02
#: Planes are fitted at most this share of the way to the edge, where the hull is upright.
INSIDE = 0.97


@kernel
def sample(
    f: int,
    bounds: PreActivationBounds,
    a: float,
    b: float,
    p: float,
    q: float,
    work: Floats,
    samples: Floats,
) -> None:
    """Fill the rows of `samples` with points within the bounds and the residual at each."""
    if f < TWO:
        for k in range(SAMPLES):
            samples[k, X] = bounds.xl + (bounds.xu - bounds.xl) * k / (SAMPLES - 1)
            samples[k, Y] = 0.0
    else:
        outline(bounds, work)
        for axis in (X, Y):
            centre = 0.0
            for k in range(CORNERS):
                centre += work[k, axis] / CORNERS
            samples[SAMPLES - 1, axis] = centre
            for k in range(CORNERS):
                samples[k, axis] = work[k, axis]
                samples[CORNERS + k, axis] = (work[k, axis] + work[(k + 1) % CORNERS, axis]) / 2
                samples[2 * CORNERS + k, axis] = (work[k, axis] + centre) / 2
    for k in range(SAMPLES):
        x, y = samples[k, X], samples[k, Y]
        samples[k, G] = (value(f, x, p, q) if f < TWO else tangent(f, x, y)[0]) - a * x - b * y


@kernel
def _centre(f: int) -> int:
    """Return the index of the sample at the centre."""
    return SAMPLES // 2 if f < TWO else SAMPLES - 1


@kernel
def leaning_point(
    f: int, samples: Floats, a: float, b: float, sign: float, lean: float
) -> tuple[float, float]:
    """Return the point that is `lean` of the way from the centre to where sign·f is largest."""
    best, top = 0, -math.inf
    for k in range(SAMPLES):
        height = sign * (samples[k, G] + a * samples[k, X] + b * samples[k, Y])
        if height > top:
            best, top = k, height
    centre = _centre(f)
    # A little off the line between them, which often is an edge of the hull.
    x = samples[centre, X] + (lean + 1.3e-4) * (samples[best, X] - samples[centre, X])
    y = samples[centre, Y] + (lean + 0.7e-4) * (samples[best, Y] - samples[centre, Y])
    return x, y


@kernel
def _hull_slopes(
    samples: Floats, sign: float, x0: float, y0: float, rx: float, ry: float, floor: float
) -> tuple[float, float]:
    """Find the slopes of the upper hull of sign·samples at (x0, y0), by the simplex method.

    The coordinates are scaled by the half-widths rx and ry. The basis is a triangle around the
    point, and starts as three points outside the bounds at the height `floor`, which limits the
    slopes.
    """
    ux, uy, uz = -2.0, -2.0, floor
    vx, vy, vz = 2.7, -0.7, floor
    wx, wy, wz = -0.7, 2.7, floor
    kx, ky = 1.0 / rx if rx > 0 else 0.0, 1.0 / ry if ry > 0 else 0.0
    a = b = 0.0
    for _ in range(12):
        area = (vx - ux) * (wy - uy) - (wx - ux) * (vy - uy)
        if not abs(area) > 1e-9:
            break
        a = ((vz - uz) * (wy - uy) - (wz - uz) * (vy - uy)) / area
        b = ((vx - ux) * (wz - uz) - (wx - ux) * (vz - uz)) / area
        x = y = z = 0.0
        worst = 1e-9 * abs(floor)
        found = False
        for k in range(SAMPLES):
            sx, sy, sz = (samples[k, X] - x0) * kx, (samples[k, Y] - y0) * ky, sign * samples[k, G]
            above = sz - uz - a * (sx - ux) - b * (sy - uy)
            if above > worst:
                worst, x, y, z, found = above, sx, sy, sz, True
        if not found:
            break
        # The ratio test, on the barycentric coordinates of the origin and of the new point.
        old_u, new_u = (
            (vx * wy - wx * vy) / area,
            ((vx - x) * (wy - y) - (wx - x) * (vy - y)) / area,
        )
        old_v, new_v = (
            (wx * uy - ux * wy) / area,
            ((wx - x) * (uy - y) - (ux - x) * (wy - y)) / area,
        )
        old_w, new_w = 1.0 - old_u - old_v, 1.0 - new_u - new_v
        ratio_u = old_u / new_u if new_u > 1e-9 else math.inf
        ratio_v = old_v / new_v if new_v > 1e-9 else math.inf
        ratio_w = old_w / new_w if new_w > 1e-9 else math.inf
        if ratio_u <= min(ratio_v, ratio_w):
            ux, uy, uz = x, y, z
        elif ratio_v <= ratio_w:
            vx, vy, vz = x, y, z
        else:
            wx, wy, wz = x, y, z
    return sign * a * kx, sign * b * ky


@kernel
def _tilt_at(
    bounds: PreActivationBounds,
    samples: Floats,
    low: float,
    high: float,
    sign: float,
    x0: float,
    y0: float,
) -> tuple[float, float]:
    """Return what to add to the sampled slopes, to make one side tightest at (x0, y0)."""
    rx, ry = (bounds.xu - bounds.xl) / 2, (bounds.yu - bounds.yl) / 2
    floor = (high if sign > 0 else -low) - (1.0 + 2.0 * TILT) * (high - low)
    return _hull_slopes(samples, sign, x0, y0, rx, ry, floor)


@kernel
def best_plane(
    f: int,
    bounds: PreActivationBounds,
    parallel: tuple[float, float, float, float],
    sign: float,
    x0: float,
    y0: float,
    p: float,
    q: float,
    work: Floats,
    samples: Floats,
) -> tuple[float, float, float, float]:
    """Find a relaxation (a, b, low, high) whose side `sign` is tightest at (x0, y0).

    It returns `parallel` unless another is better there. `samples` must come from `sample`, with
    the slopes of `parallel`.
    """
    a, b, low, high = parallel
    width = high - low
    side = high if sign > 0 else -low
    da, db = _tilt_at(bounds, samples, low, high, sign, x0, y0)
    hull = -math.inf
    for k in range(SAMPLES):
        tilt = da * (samples[k, X] - x0) + db * (samples[k, Y] - y0)
        hull = max(hull, sign * (samples[k, G] - tilt))
    if not hull < side - LEAST_GAIN * width:
        return parallel
    new_low, new_high = residual(f, bounds, a + da, b + db, p, q, work)
    if (new_high if sign > 0 else -new_low) + sign * (da * x0 + db * y0) < side:
        return a + da, b + db, new_low, new_high
    return parallel


@kernel
def _inside(
    f: int, bounds: PreActivationBounds, samples: Floats, x: float, y: float
) -> tuple[float, float]:
    """Move the point towards the centre, until it is at most INSIDE of the way to the edge."""
    centre = _centre(f)
    cx, cy, share = samples[centre, X], samples[centre, Y], 1.0
    dx, dy = x - cx, 0.0 if f < TWO else y - cy
    for a, b, low, high in (
        (1.0, 0.0, bounds.xl, bounds.xu),
        (0.0, 1.0, bounds.yl, bounds.yu),
        (bounds.kx, bounds.ky, bounds.sl, bounds.su),
        (bounds.kx, -bounds.ky, bounds.dl, bounds.du),
    ):
        move = a * dx + b * dy
        if move != 0:
            share = min(share, INSIDE * ((high if move > 0 else low) - a * cx - b * cy) / move)
    return cx + max(share, 0.0) * dx, cy + max(share, 0.0) * dy


@kernel
def turn_plane(
    f: int,
    bounds: PreActivationBounds,
    plane: Floats,
    sign: float,
    x: float,
    y: float,
    share: float,
    p: float,
    q: float,
    work: Floats,
    samples: Floats,
) -> None:
    """Turn a relaxation, in place, by this share towards the one that is tightest at (x, y).

    `plane` holds (a, b, low, high). Its offsets are bounded afresh, so it stays sound.
    """
    a, b, low, high = plane[SLOPE], plane[SLOPE + 1], plane[LOW], plane[HIGH]
    sample(f, bounds, a, b, p, q, work, samples)
    x, y = _inside(f, bounds, samples, x, y)
    da, db = _tilt_at(bounds, samples, low, high, sign, x, y)
    a, b = a + share * da, b + share * db
    low, high = residual(f, bounds, a, b, p, q, work)
    if high - low < math.inf:
        plane[SLOPE], plane[SLOPE + 1], plane[LOW], plane[HIGH] = a, b, low, high
