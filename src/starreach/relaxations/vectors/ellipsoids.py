"""Ellipsoidal calculus: outer ellipsoids around the origin, many at a time.

Vector functions keep their remainders in ellipsoids, and ellipsoidal order reduction uses them too.
A *shape* is a symmetric matrix E. It holds the vectors d with (u·d)² ≤ uᵀEu for every u. Arrays of
shapes are [count, n, n]. Each function here gives shapes that hold the exact set, rounding
included, or that are not finite.

The sums are those of least trace (Durieu, Walter and Polyak, "Multi-Input Multi-Output Ellipsoidal
State Bounding", Journal of Optimization Theory and Applications, 2001). docs/attention.md has the
derivations.
"""

import math
from functools import cache

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.rounding import UNIT, gamma
from starreach.jit.compiler import kernel, summing_kernel
from starreach.relaxations.balls import FIELDS, START, STOP

#: Added to every squared length, which keeps divisions safe and covers underflow in float64.
FLOOR = 1e-60
#: With this many squarings, a bound on an eigenvalue is within a few percent.
SQUARINGS = 5


def limits(rows: Array) -> tuple[float, float]:
    """Return the unit roundoff of an array's type, and twice its smallest normal number."""
    return _limits(rows.dtype)


@cache
def _limits(dtype: np.dtype[np.floating]) -> tuple[float, float]:
    return float(np.finfo(dtype).eps) / 2, 2 * float(np.finfo(dtype).tiny)


def _diagonal(shapes: Floats) -> Floats:
    """Return the diagonals, as a view that can be written to."""
    return np.asarray(np.einsum("...ii->...i", shapes))


@kernel
def _pad(shapes: Floats, share: float, floor: float) -> None:
    n = shapes.shape[1]
    for shape in shapes:
        for i in range(n):
            for j in range(i):
                shape[i, j] = shape[j, i] = (shape[i, j] + shape[j, i]) / 2
            shape[i, i] += n * (share * shape[i, i] + floor)


def _padded(shapes: Array, relative: float, absolute: float = 0.0) -> Floats:
    """Enlarge shapes whose entry i, j may be off by relative·√(EᵢᵢEⱼⱼ) + absolute.

    By Cauchy–Schwarz such an error is under n times its own diagonal.
    """
    result, n = np.array(shapes, np.float64, order="C"), shapes.shape[-1]
    share = 2 * (relative + 4 * UNIT) if relative < 0.25 else np.inf
    _pad(result.reshape(-1, n, n), share, 2 * absolute + FLOOR)
    return result


def _lengths(shapes: Floats) -> Floats:
    return np.asarray(np.sqrt(np.einsum("...ii", shapes) + FLOOR))


def half_widths(shapes: Floats) -> Floats:
    """Return the half-widths [count, n] of the least box around each ellipsoid."""
    return np.asarray(np.sqrt(_diagonal(shapes)) * (1 + gamma(1)))


@summing_kernel
def _weigh(rows: Array, balls: Ints, factors: Array, squares: Array, total: Floats) -> int:
    """Give each column that is not all zeros its 1/√w, and add each group's w to the total.

    Returns the most columns that `_scale` will keep of a row.
    """
    widest, columns = 0, len(squares)
    for r in range(len(rows)):
        sizes, b, start = factors[r], 0, 0
        for k in range(columns):
            squares[k] = 0
        for row in rows[r]:
            for k in range(columns):
                sizes[k] += abs(row[k])
                squares[k] += row[k] * row[k]
        while start < columns:
            stop = start + 1
            if b < len(balls) and balls[b, START] == start:
                stop, b = max(balls[b, STOP], stop), b + 1
            size = square = 0.0
            for k in range(start, stop):
                size, square = size + sizes[k], square + squares[k]
            if size != 0:
                factor = rows.dtype.type(1 / math.sqrt(math.sqrt(square + FLOOR)))
                total[r] += 1 / np.float64(factor) ** 2
                for k in range(start, stop):
                    sizes[k] = factor
            start = stop
        kept = 0
        for k in range(columns):
            kept += sizes[k] != 0
        widest = max(widest, kept)
    return widest


@kernel
def _scale(rows: Array, factors: Array, out: Array) -> None:
    """Write the columns whose factor is not 0, times it. A step's row has few of all columns."""
    for r in range(len(rows)):
        at = start = 0
        for stop in range(factors.shape[1] + 1):
            if stop < factors.shape[1] and factors[r, stop] != 0:
                continue
            for j in range(rows.shape[1] if start < stop else 0):
                target, source, factor = out[r, j, at:], rows[r, j, start:], factors[r, start:]
                for k in range(stop - start):
                    target[k] = source[k] * factor[k]
            at, start = at + stop - start, stop + 1


def around(rows: Array, balls: Ints | None = None) -> Floats:
    """Enclose each zonotope rows[r] @ α in an ellipsoid.

    For any weights w > 0, (Σₖ ‖Gₖᵀu‖)² ≤ Σₖ wₖ · Σₖ ‖Gₖᵀu‖²/wₖ, where Gₖ is one column or a ball's
    columns. The weights that are best on average are the lengths of the Gₖ.

    Args:
        rows: The generators, [count, n, noise symbol].
        balls: The runs of noise symbols that lie in balls, as in `relaxations.balls`.
    """
    (unit, tiny), (count, _, columns) = limits(rows), rows.shape
    balls = np.empty((0, FIELDS), np.int64) if balls is None else balls
    rows, total = np.ascontiguousarray(rows), np.full(count, FLOOR**0.5)
    factors = np.zeros((count, columns), rows.dtype)
    widest = _weigh(rows, balls, factors, np.empty(columns, rows.dtype), total)
    scaled = np.zeros((*rows.shape[:2], widest), rows.dtype)
    _scale(rows, factors, scaled)
    total *= 1 + gamma(columns + 8)
    shapes = _padded(scaled @ scaled.mT, (columns + 8) * unit, columns * tiny)
    return np.asarray(total[:, None, None] * shapes)


def around_box(radii: Floats) -> Floats:
    """Enclose the box with each row of half-widths in an ellipsoid."""
    shapes = np.zeros((*radii.shape, radii.shape[-1]))
    total = radii.sum(axis=-1, keepdims=True) * (1 + gamma(radii.shape[-1]))
    _diagonal(shapes)[:] = radii * total + FLOOR
    return shapes


def added(*parts: Floats) -> Floats:
    """Enclose the Minkowski sum of these arrays of ellipsoids, entry by entry."""
    lengths = [_lengths(part)[..., None, None] for part in parts]
    total = sum(part / length for part, length in zip(parts, lengths, strict=True))
    return _padded(np.asarray(total * sum(lengths)), gamma(2 * len(parts)))


def combined(weights: Floats, shapes: Floats) -> Floats:
    """Enclose, for each r, the sums Σⱼ cⱼ·dⱼ with |cⱼ| ≤ weights[r, j] and dⱼ in shapes[j]."""
    lengths = _lengths(shapes)
    total = (weights / lengths) @ shapes.reshape(len(shapes), -1) * (weights @ lengths)[:, None]
    return _padded(total.reshape(-1, *shapes.shape[1:]), gamma(2 * len(shapes)))


def mapped(matrices: Floats, shapes: Floats) -> Floats:
    """Enclose, for each r, the image of shapes[r] under matrices[r]."""
    sizes = (np.abs(matrices) @ half_widths(shapes)[..., None])[..., 0]
    result = matrices @ shapes @ matrices.mT  # Entry i, j errs in proportion to sizesᵢ·sizesⱼ.
    _diagonal(result)[:] += 2 * result.shape[-1] * gamma(2 * shapes.shape[-1]) * sizes**2
    return _padded(result, 0.0)


def _powers(shapes: Floats, squarings: int) -> list[tuple[Floats, Floats]]:
    """Square each shape E repeatedly, scaled to keep it in range.

    Returns:
        A pair (A, s) for each p = 1, 2, 4, ..., in which A has trace 1 and s·A^(1/p) stands for E.
    """
    n, powers, scale = shapes.shape[-1], [], np.ones(len(shapes))
    for k in range(squarings + 1):
        trace = np.einsum("...ii", shapes) + FLOOR
        shapes, scale = shapes / trace[:, None, None], scale * trace ** (0.5**k)
        shapes = _padded(shapes, gamma(n))  # the rounding of the last square, and of the division
        powers.append((shapes, scale))
        shapes = shapes @ shapes
    return powers


def largest_norms(shapes: Floats) -> Floats:
    """Bound ‖d‖₂ in each ellipsoid, by λ(E)ᵖ ≤ trace(Eᵖ)."""
    _, scale = _powers(shapes, SQUARINGS)[-1]
    return np.asarray(np.sqrt(scale) * (1 + gamma(shapes.shape[-1] ** 2 + 1024)))


def largest_products(first: Floats, second: Floats) -> Floats:
    """Bound |a·b| for a in first[r] and b in second[c], as a matrix [r, c].

    Its square is the largest eigenvalue of the shapes' product AB, and λ(AB)ᵖ ≤ trace(AᵖBᵖ).
    """
    slack, best = gamma(first.shape[-1] ** 2 + 1024), np.full((len(first), len(second)), np.inf)
    for k, ((a, s), (b, t)) in enumerate(zip(_powers(first, 3), _powers(second, 3), strict=True)):
        traces = a.reshape(len(a), -1) @ b.reshape(len(b), -1).T + slack
        best = np.minimum(best, np.outer(s, t) * traces ** (0.5**k))
    return np.asarray(np.sqrt(best) * (1 + slack))


def factors(shapes: Floats) -> Floats:
    """Find matrices L such that each ellipsoid lies in {L·β : ‖β‖₂ ≤ 1}, or give NaN.

    Cholesky's factor is not trusted: what L·Lᵀ misses must be outweighed by the padding.
    """
    n, scale = shapes.shape[-1], np.sqrt(_diagonal(shapes) + FLOOR)
    unit = shapes / scale[..., None] / scale[..., None, :]  # its entries are at most about 1
    padding = 8 * n * gamma(n + 8)
    _diagonal(unit)[:] += padding
    try:
        lower = np.linalg.cholesky(unit)
    except np.linalg.LinAlgError:
        return np.full(shapes.shape, np.nan)
    missed = np.abs(lower @ lower.mT - unit).sum(axis=-1).max(axis=-1)
    return np.where((missed <= padding / 2)[..., None, None], scale[..., None] * lower, np.nan)
