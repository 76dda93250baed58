"""Bounds over a zonotope with a few slabs lo ≤ d·α ≤ hi, by weak duality in place of an LP.

For any multipliers λ,  v·α ≤ ‖v − Σ λᵢdᵢ‖₁ + Σ max(λᵢ·loᵢ, λᵢ·hiᵢ).  Good ones come from the same
problem on an ellipsoid, where it is k-dimensional, so each bound costs one sweep along the row.
docs/relaxations.md has the derivation.
"""

import math
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.rounding import UNIT
from starreach.engines.domains.zonotope.rows import combine, copy, inflation, norm
from starreach.jit.blas import add_product
from starreach.jit.compiler import allocating_kernel, kernel, summing_kernel
from starreach.relaxations.balls import ball_norm
from starreach.relaxations.polygon import DL, KX, KY, SL, XL, YL

#: Coordinate descent visits each multiplier this many times.
SWEEPS = 3
#: A slab's limits are taken to lie inside the ellipsoid by this much.
EDGE = 0.97


class Slabs(NamedTuple):
    """limits[i, 0] ≤ normals[i]·α ≤ limits[i, 1], with ‖normals[i]‖₁ ≤ 2 and about 1."""

    normals: Array
    limits: Floats
    metric: Array  # the ellipsoid's weight for each noise symbol
    weighted: Array  # metric · normalsᵀ
    gram: Floats  # normals @ weighted
    radii: Floats  # each normal's support function, which balls make less than 1


@summing_kernel
def _square(x: Array, metric: Array) -> np.float64:
    total = x.dtype.type(0)
    for k in range(len(metric)):
        total += x[k] * metric[k] * x[k]
    return np.float64(total)


@summing_kernel
def _subtract(out: Array, row: Array, normals: Array, picks: Ints, weights: Array, n: int) -> None:
    """out = row − Σ weights[j]·normals[picks[j]] over j < n. Both are padded to a multiple of 3."""
    for j in range(0, n, 3):
        p, q, r = weights[j], weights[j + 1], weights[j + 2]
        x, y, z = normals[picks[j]], normals[picks[j + 1]], normals[picks[j + 2]]
        if j:
            for k in range(len(out)):
                out[k] -= p * x[k] + q * y[k] + r * z[k]
        else:
            for k in range(len(out)):
                out[k] = row[k] - (p * x[k] + q * y[k] + r * z[k])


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
            new = max(middle - across * limits[i, 1], 0.0)
            new += min(middle - across * limits[i, 0], 0.0)
            step = new - out[i]
            if step != 0:
                square += step * (step * own - 2.0 * along[i])
                for j in range(len(out)):
                    along[j] -= step * gram[i, j]
                out[i] = new


@allocating_kernel
def tighten(
    slabs: Slabs,
    rows: Array,
    balls: Ints,
    values: Array,
    slots: Ints,
    preactivations: Floats,
    unit: float,
    tiny: float,
) -> bool:
    """Tighten every side of each unit's pre-activation bounds.

    Args:
        slabs: The constraints.
        rows: The generators of `slots`, of shape [len(slots), symbols].
        balls: The runs of noise symbols that lie in norm balls.
        values: The pass's VALUE for each slot.
        slots: Each unit's operand x and then, for a function of two variables, each y.
        preactivations: The pre-activation bounds of each unit, which are updated.
        unit: The unit roundoff of the generators.
        tiny: Their underflow.

    Returns:
        False if some unit's bounds become empty, so that no input lies in the slabs.
    """
    normals, limits, metric, weighted, gram, radii = slabs
    (k, n), (count, width), size = normals.shape, rows.shape, len(preactivations)
    along = np.zeros((count, k), rows.dtype)
    add_product(along.ravel(), k, rows.ravel(), width, weighted.ravel(), k, count, k, n, False)
    row, rest = np.empty(width, rows.dtype), np.empty(width, rows.dtype)
    picks, weights = np.zeros(k + 2, np.int64), np.zeros(k + 2, rows.dtype)
    pull, multipliers, tangents = np.empty(k), np.empty(k), np.empty((k, 2))
    for i in range(k):
        for side in range(2):
            t = min(max(limits[i, side] / radii[i], -EDGE), EDGE)
            tangents[i, side] = t / math.sqrt(1.0 - t * t)
    grow = inflation(width, unit)
    for r in range(size):
        s = count - size + r
        x, y, kx, ky = (
            values[slots[r]],
            values[slots[s]],
            preactivations[r, KX],
            preactivations[r, KY],
        )
        for direction in range(4 if count > size else 1):
            a, b = ((1.0, 0.0), (0.0, 1.0), (kx, ky), (kx, -ky))[direction]
            column, radius = (XL, YL, SL, DL)[direction], a * x.radius + abs(b) * y.radius
            if not (
                radius > 0 and preactivations[r, column + 1] - preactivations[r, column] < 1e100
            ):
                continue
            combine(row, a, rows[r], b, rows[s])
            square, p, q = _square(row, metric), a * x.centre, b * y.centre
            fixed = a * x.error + abs(b) * y.error + 8 * UNIT * (abs(p) + abs(q))
            copy(rest[n:], row[n:])
            for side in range(2):
                sign = 2.0 * side - 1.0
                for i in range(k):
                    pull[i] = sign * (a * along[r, i] + b * along[s, i])
                _multipliers(gram, tangents, pull, square, multipliers)
                used, paid, total = 0, 0.0, radius
                for i in range(k):
                    if multipliers[i] != 0:
                        picks[used], weights[used] = i, sign * multipliers[i]
                        weight = sign * weights[used]  # as rounded
                        paid += weight * limits[i, 1 if weight > 0 else 0]
                        total += 2 * abs(weight)
                        used += 1
                if not used:
                    continue
                weights[used] = weights[used + 1] = 0
                _subtract(rest[:n], row, normals, picks, weights, used)
                rounding = 4 * (k + 4) * (unit * total + tiny * width * (1 + a + abs(b)))
                reach = ball_norm(rest, balls) if len(balls) else norm(rest)
                reach = (reach + fixed + rounding) * grow + paid
                if math.isfinite(reach):
                    limit = min(sign * preactivations[r, column + side], sign * (p + q) + reach)
                    preactivations[r, column + side] = sign * limit
            if preactivations[r, column] > preactivations[r, column + 1]:
                return False
    return True
