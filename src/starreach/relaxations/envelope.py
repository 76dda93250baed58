"""Separate planes under and over a function, each as tight as it can be at one point.

The slopes come from the convex hull of sampled values, so they are only a guess. The offsets
come from `strips.residual`, which makes any slopes sound.
"""

import math

from starreach.base.arrays import Floats
from starreach.jit.compiler import kernel
from starreach.relaxations.functions import TWO
from starreach.relaxations.lookup import tangent, value
from starreach.relaxations.outline import CORNERS, X, Y, outline
from starreach.relaxations.parallel_planes import residual
from starreach.relaxations.polygon import PreActivationBounds

#: In two variables: the corners, the middles of the edges, points halfway in, and last the centre.
SAMPLES = 3 * CORNERS + 1
#: The column of a sample's residual, after X and Y.
G = 2
#: A plane tilts from the strip by about this many strip widths over the region, at most. Across a
#: thin region the hull is very steep, and steep planes magnify the operands' own errors.
TILT = 2.0
#: A tilted plane is kept only if it gains this share of the strip's width.
LEAST_GAIN = 0.02


@kernel
def sample(
    f: int,
    region: PreActivationBounds,
    a: float,
    b: float,
    p: float,
    q: float,
    work: Floats,
    samples: Floats,
) -> None:
    """Fill `samples` with points of the region and the residual f − a·x − b·y at each."""
    if f < TWO:
        for k in range(SAMPLES):
            samples[k, X] = region.xl + (region.xu - region.xl) * k / (SAMPLES - 1)
            samples[k, Y] = 0.0
    else:
        outline(region, work)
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
def leaning_point(
    f: int, samples: Floats, a: float, b: float, sign: float, lean: float
) -> tuple[float, float]:
    """A point `lean` of the way from the region's centre to where sign·f is largest."""
    best, top = 0, -math.inf
    for k in range(SAMPLES):
        height = sign * (samples[k, G] + a * samples[k, X] + b * samples[k, Y])
        if height > top:
            best, top = k, height
    centre = SAMPLES // 2 if f < TWO else SAMPLES - 1
    # A little off the line between them, which often is an edge of the hull.
    x = samples[centre, X] + (lean + 1.3e-4) * (samples[best, X] - samples[centre, X])
    y = samples[centre, Y] + (lean + 0.7e-4) * (samples[best, Y] - samples[centre, Y])
    return x, y


@kernel
def _hull_slopes(
    samples: Floats, sign: float, x0: float, y0: float, rx: float, ry: float, floor: float
) -> tuple[float, float]:
    """The slopes of the upper hull of sign·samples at (x0, y0), by the simplex method.

    The basis is a triangle around that point. It starts as three low points outside the region.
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
def tilt_at(
    region: PreActivationBounds,
    samples: Floats,
    low: float,
    high: float,
    sign: float,
    x0: float,
    y0: float,
) -> tuple[float, float]:
    """What to add to the sampled strip's slopes, for the side that is tightest at (x0, y0)."""
    rx, ry = (region.xu - region.xl) / 2, (region.yu - region.yl) / 2
    floor = (high if sign > 0 else -low) - (1.0 + 2.0 * TILT) * (high - low)
    return _hull_slopes(samples, sign, x0, y0, rx, ry, floor)


@kernel
def best_plane(
    f: int,
    region: PreActivationBounds,
    strip: tuple[float, float, float, float],
    sign: float,
    x0: float,
    y0: float,
    p: float,
    q: float,
    work: Floats,
    samples: Floats,
) -> tuple[float, float, float, float]:
    """A strip whose upper (sign 1) or lower (sign −1) side is tightest at (x0, y0).

    `samples` must come from `sample` with the slopes of `strip`.
    """
    a, b, low, high = strip
    width = high - low
    side = high if sign > 0 else -low
    da, db = tilt_at(region, samples, low, high, sign, x0, y0)
    hull = -math.inf
    for k in range(SAMPLES):
        tilt = da * (samples[k, X] - x0) + db * (samples[k, Y] - y0)
        hull = max(hull, sign * (samples[k, G] - tilt))
    if not hull < side - LEAST_GAIN * width:
        return strip
    new_low, new_high = residual(f, region, a + da, b + db, p, q, work)
    if (new_high if sign > 0 else -new_low) + sign * (da * x0 + db * y0) < side:
        return a + da, b + db, new_low, new_high
    return strip
