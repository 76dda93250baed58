"""Vectorised loops over one row of nodes: ranges, steps along the axes, and elementwise functions.

Nothing here rounds outward. The transformers that call these loops pay for that.
"""

import math

import numpy as np

from starreach.base.arrays import Floats
from starreach.engines.domains.mesh.state import Mesh
from starreach.jit.compiler import kernel, summing_kernel
from starreach.relaxations import lookup
from starreach.relaxations.functions import TWO, Family, Fn, Fn2

#: The absolute error of `_sigmoid`, and of each factor and slope made from it (docs/mesh.md).
GATE_ERROR = 1e-10
#: This is above the root of any square that underflows.
LOST_ROOT = 1e-150
_MAGNITUDE = 2**63 - 1


@kernel
def _ordered(bits: int) -> int:
    """Map a float's bits to an integer that sorts as the float does, or back again.

    The compiler vectorises a maximum of integers, but not one of floats. A NaN sorts past one of
    the infinities, so it is never lost.
    """
    return bits ^ ((bits >> 63) & _MAGNITUDE)


@kernel
def _rank(x: float) -> int:
    return _ordered(np.float64(x).view(np.int64))  # type: ignore[arg-type]


@kernel
def _number(rank: int) -> float:
    return np.int64(_ordered(rank)).view(np.float64)


@kernel
def extremes(x: Floats) -> tuple[float, float]:
    low, high = _MAGNITUDE, -_MAGNITUDE
    for n in range(len(x)):
        rank = _rank(x[n])
        low, high = min(low, rank), max(high, rank)
    return _number(low), _number(high)


@kernel
def envelope_extremes(x: Floats, radii: Floats) -> tuple[float, float, float]:
    """Return the least x − radius, the greatest x + radius, and the greatest radius."""
    low, high, widest = _MAGNITUDE, -_MAGNITUDE, 0
    for n in range(len(x)):
        low, high = min(low, _rank(x[n] - radii[n])), max(high, _rank(x[n] + radii[n]))
        widest = max(widest, _rank(abs(radii[n])))
    return _number(low), _number(high), _number(widest)


@kernel
def longest_step(mesh: Mesh, x: Floats, axis: int) -> float:
    """Return the most that x changes from a node to the next one along an axis."""
    ahead, inner, longest = x[mesh.strides[axis] :], mesh.inner[axis], 0
    for n in range(len(ahead)):
        longest = max(longest, _rank(abs((ahead[n] - x[n]) * inner[n])))
    return _number(longest)


@summing_kernel
def variances(mesh: Mesh, x: Floats, y: Floats, cross: float, out: Floats, spare: Floats) -> None:
    """Give each node a number, whose interpolant bounds the variance over a cell's corners.

    That number is a quarter of the squared steps of the edges that meet at the node, summed over
    the axes. A squared step is Δx² + Δy² + cross·|Δx·Δy|.
    """
    fill(out, 0.0)
    for axis in range(len(mesh.strides)):
        stride, inner = mesh.strides[axis], mesh.inner[axis]
        xs, ys, later, target = x[stride:], y[stride:], spare[stride:], out[stride:]
        for n in range(len(xs)):
            dx, dy = xs[n] - x[n], ys[n] - y[n]
            spare[n] = (dx * dx + dy * dy + cross * abs(dx * dy)) * inner[n] * 0.25
        fill(spare[len(xs) :], 0.0)
        for n in range(stride):
            out[n] += spare[n]
        for n in range(len(xs)):
            target[n] += max(spare[n], later[n])


@kernel
def dilate(mesh: Mesh, x: Floats, spare: Floats) -> None:
    """Replace each number by the greatest one at any corner of the cells around its node."""
    for axis in range(len(mesh.strides)):
        stride, inner = mesh.strides[axis], mesh.inner[axis]
        ahead, later = x[stride:], spare[stride:]
        for n in range(len(ahead)):
            here, there = x[n], ahead[n]
            spare[n] = there if (inner[n] > 0) & (there > here) else here
        for n in range(len(ahead), len(x)):
            spare[n] = x[n]
        for n in range(stride):
            x[n] = spare[n]
        for n in range(len(ahead)):
            here, there = later[n], spare[n]
            ahead[n] = there if (inner[n] > 0) & (there > here) else here


@kernel
def fill(out: Floats, number: float) -> None:
    for n in range(len(out)):
        out[n] = number


@summing_kernel
def plane(out: Floats, a: float, x: Floats, b: float, y: Floats, c: float) -> None:
    for n in range(len(out)):
        out[n] = a * x[n] + b * y[n] + c


@summing_kernel
def _sigmoid(x: float) -> float:
    """Compute σ(x) without a call, as the 128th power of Taylor's series for exp(−x/128)."""
    t = min(max(x, -32.0), 32.0) * (-1 / 128)
    e = 1 / 720 + t * (1 / 5040 + t * (1 / 40320 + t * (1 / 362880)))
    e = 1.0 + t * (1.0 + t * (1 / 2 + t * (1 / 6 + t * (1 / 24 + t * (1 / 120 + t * e)))))
    for _ in range(7):
        e *= e
    return 1.0 / (1.0 + e)


@summing_kernel
def _gates(f: int, x: Floats, y: Floats, out: Floats, a: Floats, b: Floats) -> None:
    for n in range(len(out)):
        b[n] = _sigmoid(x[n])
    if f == Fn2.GATE:
        for n in range(len(out)):
            s = b[n]
            out[n], a[n] = s * y[n], s * (1.0 - s) * y[n]
        return
    for n in range(len(out)):
        a[n] = 2.0 * _sigmoid(2.0 * y[n]) - 1.0
    for n in range(len(out)):
        s, t = b[n], a[n]
        out[n], a[n], b[n] = s * t, s * (1.0 - s) * t, s * (1.0 - t * t)


@kernel
def _pieces(f: int, x: Floats, p: float, q: float, out: Floats, a: Floats) -> None:
    """Evaluate a piecewise-linear function from its value at a break and its three slopes."""
    l, u = extremes(x)
    first, last = lookup.breaks(f, l, u, p, q)
    first, last = min(max(first, l), u), min(max(last, l), u)
    start = lookup.value(f, first, p, q)
    left, middle = lookup.slope(f, first, p, q), lookup.slope(f, last, p, q)
    right = lookup.slope(f, u, p, q)
    for n in range(len(out)):
        v = x[n]
        ends = left * min(v - first, 0.0) + right * max(v - last, 0.0)
        out[n] = start + middle * (min(max(v, first), last) - first) + ends
        a[n] = left if v <= first else middle if v <= last else right


@kernel
def evaluate(
    f: int, x: Floats, y: Floats, p: float, q: float, out: Floats, a: Floats, b: Floats
) -> None:
    """Write a function's values to `out`, its slopes in x to `a`, and any slopes in y to `b`.

    The table serves every function. The common ones also have a vectorised loop.
    """
    if f == Fn2.GATE or f == Fn2.GATE_TANH:
        _gates(f, x, y, out, a, b)
    elif lookup.family(f) == Family.LINEAR:
        _pieces(f, x, p, q, out, a)
    elif f == Fn.SQUARE:
        for n in range(len(out)):
            out[n], a[n] = x[n] * x[n], 2.0 * x[n]
    elif f == Fn2.HYPOT:
        for n in range(len(out)):
            out[n] = math.sqrt(x[n] * x[n] + y[n] * y[n])
        for n in range(len(out)):
            inverse = 1.0 / (out[n] + LOST_ROOT)
            a[n], b[n] = x[n] * inverse, y[n] * inverse
    elif f < TWO:
        for n in range(len(out)):
            out[n], a[n] = lookup.value(f, x[n], p, q), lookup.slope(f, x[n], p, q)
    else:
        for n in range(len(out)):
            out[n], a[n], b[n] = lookup.tangent(f, x[n], y[n])
