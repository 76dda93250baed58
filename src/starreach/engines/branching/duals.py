"""Ranges over a star with a few slabs lo ≤ d·α ≤ hi, by weak duality. See docs/relaxations.md.

For any multipliers λ,  v·α ≤ ‖v − Σ λᵢdᵢ‖₁ + Σ max(λᵢ·loᵢ, λᵢ·hiᵢ).  Good ones come from the same
problem on an ellipsoid, where it is k-dimensional, so each bound costs one sweep along the row.
"""

import math
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.jit import kernel, summing_kernel
from starreach.base.rounding import UNIT
from starreach.engines.star.rows import add_scaled, combine, inflation, norm
from starreach.relaxations.polygon import KX, KY

SWEEPS = 3
#: A slab's limits are taken to lie inside the ellipsoid by this much.
EDGE = 0.97


class Slabs(NamedTuple):
    """limits[i, 0] ≤ normals[i]·α ≤ limits[i, 1], with ‖normals[i]‖₁ ≤ 2 and about 1."""

    normals: Array
    limits: Floats
    metric: Array  # the ellipsoid's weight for each column
    gram: Floats  # normals · metric · normalsᵀ


@summing_kernel
def _inner(x: Array, metric: Array, y: Array) -> float:
    total = x.dtype.type(0)
    for k in range(len(metric)):
        total += x[k] * metric[k] * y[k]
    return np.float64(total)


@kernel
def _multipliers(gram: Floats, limits: Floats, along: Floats, square: float, out: Floats) -> None:
    """Coordinate descent on the ellipsoid's dual. `along` is normals·metric·v and is used up."""
    for i in range(len(out)):
        out[i] = 0.0
    for _ in range(SWEEPS if len(out) > 1 else 1):
        for i in range(len(out) - 1, -1, -1):
            own = gram[i, i]
            pull = along[i] / own
            middle = pull + out[i]
            across = math.sqrt(max(square / own - pull * pull, 0.0))
            new = max(middle - across * limits[i, 1], 0.0) + min(
                middle - across * limits[i, 0], 0.0
            )
            step = new - out[i]
            if step != 0:
                square += step * (step * own - 2.0 * along[i])
                for j in range(len(out)):
                    along[j] -= step * gram[i, j]
                out[i] = new


@kernel
def tighten(
    slabs: Slabs,
    xs: Array,
    ys: Array,
    facts: Floats,
    along: Floats,
    regions: Floats,
    directions: int,
    unit: float,
    tiny: float,
) -> None:
    """Narrow each region in x, y, kx·x + ky·y and kx·x − ky·y, or the first few of those.

    Row r of xs and ys holds the operands' generators. facts[side, r] is an operand's centre, error
    and radius, and along[side, r] its inner products with the normals.
    """
    normals, limits, metric, gram = slabs
    k, n = normals.shape
    row, rest = np.empty(xs.shape[1], xs.dtype), np.empty(n, xs.dtype)
    pull, weights = np.empty(k), np.empty(k)
    tangents = np.empty((k, 2))
    for i in range(k):
        for side in range(2):
            t = min(max(limits[i, side], -EDGE), EDGE)
            tangents[i, side] = t / math.sqrt(1.0 - t * t)
    grow = inflation(len(row), unit)
    for r in range(len(regions)):
        kx, ky = regions[r, KX], regions[r, KY]
        for direction in range(directions):
            a, b = ((1.0, 0.0), (0.0, 1.0), (kx, ky), (kx, -ky))[direction]
            column = (0, 2, 6, 8)[direction]
            radius = a * facts[0, r, 2] + abs(b) * facts[1, r, 2]
            if not (radius > 0 and regions[r, column + 1] - regions[r, column] < 1e100):
                continue
            combine(row, a, xs[r], b, ys[r])
            square, tail = _inner(row, metric, row), norm(row[n:])
            p, q = a * facts[0, r, 0], b * facts[1, r, 0]
            error = a * facts[0, r, 1] + abs(b) * facts[1, r, 1] + 8 * UNIT * (abs(p) + abs(q))
            for side in range(2):
                sign = 2.0 * side - 1.0
                for i in range(k):
                    pull[i] = sign * (a * along[0, r, i] + b * along[1, r, i])
                _multipliers(gram, tangents, pull, square, weights)
                paid = size = 0.0
                for i in range(k):
                    weight = np.float64(xs.dtype.type(weights[i]))
                    if weight != 0:
                        if size == 0:
                            combine(rest, sign, row, -weight, normals[i])
                        else:
                            add_scaled(rest, -weight, normals[i])
                        paid += weight * limits[i, 1 if weight > 0 else 0]
                        size += 2 * abs(weight)
                if size == 0:
                    continue
                rounding = (
                    4 * (k + 4) * (unit * (radius + size) + tiny * len(row) * (1 + a + abs(b)))
                )
                reach = (norm(rest) + tail + error + rounding) * grow + paid
                if math.isfinite(reach):
                    limit = min(sign * regions[r, column + side], sign * (p + q) + reach)
                    regions[r, column + side] = sign * limit
