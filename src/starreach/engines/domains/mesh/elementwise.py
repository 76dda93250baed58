"""The mesh transformers for one element of an elementwise function.

Each evaluates the function at its operands' nodes, and bounds what the interpolant of those results
leaves out. `relax` gives one bound for the whole mesh, with slopes for the operands' deviations.
`enclose` gives a local value a radius at each node. docs/mesh.md has the derivations.
"""

import math
from typing import Any

from starreach.base.arrays import Floats
from starreach.base.rounding import TINY
from starreach.engines.domains.mesh.rows import (
    GATE_ERROR,
    LOST_ROOT,
    dilate,
    evaluate,
    extremes,
    fill,
    longest_step,
    plane,
    variances,
)
from starreach.engines.domains.mesh.state import Mesh
from starreach.jit.compiler import kernel
from starreach.relaxations import lookup
from starreach.relaxations.elementwise import parallel_relaxation
from starreach.relaxations.functions import TWO, Family, Fn, Fn2
from starreach.relaxations.interpolation import (
    UPWARD,
    image_width,
    interpolation_gap,
    product_curvature,
    slope_range,
)
from starreach.relaxations.polygon import PreActivationBounds
from starreach.relaxations.unary import SLOPE_ERROR, VALUE_ERROR, image

#: Parallel planes are tried too once the error is this share of the nodes' range. It affects only
#: tightness.
TRY_PLANES = 0.25


@kernel
def _range(v: Any) -> tuple[float, float]:
    """Bound any node of a value plus any of its deviations."""
    pad = v.deviation + VALUE_ERROR * v.size
    return v.low - pad, v.high + pad


@kernel
def _unary(mesh: Mesh, op: Any, x: Any, xs: Floats, out: Floats) -> tuple[float, float]:
    """Return the slope and the error for a function of one variable, and write its nodes."""
    f, p, q = op.function, op.p, op.q
    l, u = _range(x)
    low, high = slope_range(f, l, u, p, q)
    if not high - low < math.inf:
        return 0.0, math.inf
    steepest = max(-low, high)
    if low == high:  # The function is linear here.
        start = lookup.value(f, x.low, p, q)
        plane(out, low, xs, 0.0, xs, start - low * x.low)
        return low, VALUE_ERROR * (abs(start) + steepest * x.size)
    variance = 0.0
    for axis in range(len(mesh.strides)):
        variance += longest_step(mesh, xs, axis) ** 2 / 4
    below, above = interpolation_gap(f, x.low, x.high, variance, p, q)
    evaluate(f, xs, xs, p, q, out, mesh.scratch[0], mesh.scratch[1])
    for n in range(len(out)):
        out[n] += (above - below) / 2
    rounding = VALUE_ERROR * steepest * x.size + lookup.absolute_error(f)
    return low / 2 + high / 2, (high - low) / 2 * x.deviation + (above + below) / 2 + rounding


@kernel
def _maximum(mesh: Mesh, x: Any, y: Any, xs: Floats, ys: Floats) -> tuple[float, float]:
    """Return the slope in x and the error for max(x, y), which is y + relu(x − y)."""
    difference, rounding = mesh.scratch[0], VALUE_ERROR * (x.size + y.size)
    plane(difference, 1.0, xs, -1.0, ys, 0.0)
    low, high = extremes(difference)
    deviation, variance = x.deviation + y.deviation + rounding, 0.0
    if low > deviation or high < -deviation:
        return 1.0 if low > 0 else 0.0, 0.0
    for axis in range(len(mesh.strides)):
        variance += (longest_step(mesh, difference, axis) + rounding) ** 2 / 4
    return 0.5, (deviation + math.sqrt(variance + TINY)) / 2


@kernel
def _binary(
    mesh: Mesh, f: int, x: Any, y: Any, xs: Floats, ys: Floats, out: Floats
) -> tuple[float, float, float]:
    """Return both slopes and the error for a function of two variables, and write its nodes."""
    evaluate(f, xs, ys, 0.0, 0.0, out, mesh.scratch[0], mesh.scratch[1])
    if f == Fn2.MAXIMUM:
        a, error = _maximum(mesh, x, y, xs, ys)
        return a, 1.0 - a, error
    rx, ry = x.deviation, y.deviation
    # What each second derivative is multiplied by, for the deviations and between the nodes.
    xx, xy, yy, diameter = rx * rx / 2 + TINY, rx * ry + TINY, ry * ry / 2 + TINY, 0.0
    for axis in range(len(mesh.strides)):
        dx, dy = longest_step(mesh, xs, axis), longest_step(mesh, ys, axis)
        xx, xy, yy, diameter = (
            xx + dx * dx / 8,
            xy + dx * dy / 4,
            yy + dy * dy / 8,
            diameter + dx + dy,
        )
    (al, au), (bl, bu) = extremes(mesh.scratch[0]), extremes(mesh.scratch[1])
    error = (au - al) / 2 * rx + (bu - bl) / 2 * ry
    error += SLOPE_ERROR * (max(-al, au) * rx + max(-bl, bu) * ry)
    if lookup.family(f) == Family.PRODUCT:
        (xl, xu), (yl, yu) = _range(x), _range(y)
        fxx, fxy, fyy = product_curvature(f, xl, xu, yl, yu)
        error += fxx * xx + fxy * xy + fyy * yy
        if f != Fn2.PRODUCT:
            error += GATE_ERROR * ((y.size if f == Fn2.GATE else 1.0) * (1 + rx) + ry)
        return al / 2 + au / 2, bl / 2 + bu / 2, error
    # Both slopes of the convex family are in [−1, 1]. A length also bends little far from 0.
    first_order = rx + ry + diameter / 2 + LOST_ROOT
    nearest = extremes(out)[0] / UPWARD - (diameter + rx + ry) * UPWARD
    if f == Fn2.HYPOT and nearest > 1e-100:
        error += (xx + xy / 2 + yy) / nearest
        if error < first_order:
            return al / 2 + au / 2, bl / 2 + bu / 2, error
    return 0.0, 0.0, first_order


@kernel
def relax(
    mesh: Mesh, op: Any, x: Any, y: Any, xs: Floats, ys: Floats, out: Floats
) -> tuple[float, float, float, float, float]:
    """Write an element's nodes, and relax its deviation.

    Args:
        mesh: The pass.
        op: The elementwise operation's record.
        x: The VALUE of the first operand.
        y: That of the second, or of the first again.
        xs: The nodes of x.
        ys: The nodes of y.
        out: Gets the result's nodes.

    Returns:
        (a, b, error), such that the result's deviation is within `error` of a times that of x plus
        b times that of y. Then the least and the greatest node.
    """
    f, b = op.function, 0.0
    if f < TWO:
        a, error = _unary(mesh, op, x, xs, out)
    else:
        a, b, error = _binary(mesh, f, x, y, xs, ys, out)
    low, high = extremes(out)
    if not (error <= TRY_PLANES * (high - low) and high - low < math.inf):
        inf, error = math.inf, error if high - low + error < math.inf else math.inf
        box = PreActivationBounds(
            x.lower, x.upper, y.lower, y.upper, 1.0, 1.0, -inf, inf, -inf, inf
        )
        c, d, least, most, _, _ = parallel_relaxation(f, box, op.p, op.q, mesh.workspace)
        size = abs(c) * x.size + abs(d) * y.size + abs(least) + abs(most)
        if (most - least) / 2 + VALUE_ERROR * size < error:
            a, b, error = c, d, (most - least) / 2 + VALUE_ERROR * size
            plane(out, a, xs, b, ys, least / 2 + most / 2)
            low, high = extremes(out)
    return a, b, (error + 2 * VALUE_ERROR * max(-low, high)) * UPWARD + TINY, low, high


@kernel
def _enclose_length(
    mesh: Mesh, xs: Floats, xr: Floats, ys: Floats, yr: Floats, out: Floats, radii: Floats
) -> None:
    """Enclose |z| for z = (x, y), by |Σ wᵢzᵢ|² = Σ wᵢ|zᵢ|² − the variance of the zᵢ."""
    variance, gap, spare = mesh.scratch[0], mesh.scratch[1], mesh.scratch[2]
    variances(mesh, xs, ys, 0.0, variance, spare)
    near_zero = 0
    for n in range(len(out)):
        square = xs[n] * xs[n] + ys[n] * ys[n]
        out[n], gap[n] = math.sqrt(square), square / UPWARD - variance[n] * UPWARD
        near_zero += gap[n] < 0
    if near_zero:
        plane(gap, -1.0, out, 0.0, out, 0.0)
        dilate(mesh, gap, spare)
        dilate(mesh, variance, spare)
        for n in range(len(out)):
            least, most = -gap[n], variance[n] * UPWARD
            rest = least * least / UPWARD - most
            root = math.sqrt(rest if rest > 0 else most)
            gap[n] = least - root if rest > 0 else root * UPWARD
    else:
        for n in range(len(out)):
            gap[n] = out[n] - math.sqrt(gap[n])
    for n in range(len(out)):
        out[n] -= gap[n] / 2
        radii[n] = gap[n] / 2 + xr[n] + yr[n] + LOST_ROOT


@kernel
def _enclose_square(mesh: Mesh, xs: Floats, xr: Floats, out: Floats, radii: Floats) -> None:
    """Enclose x², whose gap is exactly the variance."""
    variance = mesh.scratch[0]
    variances(mesh, xs, xr, 2.0, variance, mesh.scratch[1])
    for n in range(len(out)):
        high, low = (abs(xs[n]) + xr[n]) ** 2, max(abs(xs[n]) - xr[n], 0.0) ** 2 - variance[n]
        out[n], radii[n] = low / 2 + high / 2, high / 2 - low / 2


@kernel
def _enclose_unary(
    mesh: Mesh, op: Any, x: Any, xs: Floats, xr: Floats, out: Floats, radii: Floats
) -> None:
    """Enclose any function of one variable, with a gap for the cells around each node."""
    f, p, q, lower, upper = op.function, op.p, op.q, x.lower, x.upper
    if lookup.defined(f, x.low, x.high, p, q):
        lower, upper = -math.inf, math.inf
    variance, bottom, top, spare = (
        mesh.scratch[0],
        mesh.scratch[1],
        mesh.scratch[2],
        mesh.scratch[3],
    )
    variances(mesh, xs, xr, 2.0, variance, spare)
    plane(bottom, -1.0, xs, 1.0, xr, 0.0)
    plane(top, 1.0, xs, 1.0, xr, 0.0)
    dilate(mesh, variance, spare)
    dilate(mesh, bottom, spare)
    dilate(mesh, top, spare)
    for n in range(len(out)):
        l, u = -bottom[n], top[n]
        if lower <= l and u <= upper:
            below, above = interpolation_gap(f, l, u, variance[n], p, q)
        else:  # The function is applied to x clipped to its interval, which is x itself.
            l, u = min(max(l, lower), upper), max(min(u, upper), lower)
            below = above = image_width(f, l, u, p, q)
        low, high = image(f, min(max(xs[n] - xr[n], l), u), max(min(xs[n] + xr[n], u), l), p, q)
        low, high = low - below, high + above
        out[n], radii[n] = low / 2 + high / 2, high / 2 - low / 2


@kernel
def enclose(mesh: Mesh, op: Any, polygon: bool, slots: Any, rows: Any) -> None:
    """Write the nodes and radii of a local element, but for rounding relative to its size.

    Args:
        mesh: The pass.
        op: The elementwise operation's record.
        polygon: Whether the function is to be replaced by its interpolant, as a phasor's are.
        slots: The slots of both operands. A function of one variable has the same one twice.
        rows: Their rows, and then the result's.
    """
    f, x, y = op.function, mesh.values[slots[0]], mesh.values[slots[1]]
    xs, ys, out = mesh.nodes[rows[0]], mesh.nodes[rows[1]], mesh.nodes[rows[2]]
    xr, yr, radii = mesh.radii[rows[0]], mesh.radii[rows[1]], mesh.radii[rows[2]]
    if polygon:
        evaluate(f, xs, ys, op.p, op.q, out, mesh.scratch[0], mesh.scratch[1])
        fill(radii, lookup.absolute_error(f) + VALUE_ERROR)
    elif f == Fn2.HYPOT:
        _enclose_length(mesh, xs, xr, ys, yr, out, radii)
    elif f == Fn.SQUARE:
        _enclose_square(mesh, xs, xr, out, radii)
    elif f < TWO and not _is_linear(op, x):
        _enclose_unary(mesh, op, x, xs, xr, out, radii)
    elif f < TWO:
        slope, start = lookup.slope(f, x.high, op.p, op.q), lookup.value(f, x.low, op.p, op.q)
        plane(out, slope, xs, 0.0, xs, start - slope * x.low)
        plane(radii, abs(slope), xr, 0.0, xr, VALUE_ERROR * (abs(start) + abs(slope) * x.size))
    else:
        a, b, error, _, _ = relax(mesh, op, x, y, xs, ys, out)
        plane(radii, abs(a), xr, abs(b), yr, error)


@kernel
def _is_linear(op: Any, x: Any) -> bool:
    low, high = slope_range(op.function, x.low, x.high, op.p, op.q)
    return low == high
