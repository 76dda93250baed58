"""Norms of vectors and matrices, and norm balls, with bounds that include their own rounding.

Sets of noise use `Norm`, and band energies use the matrix bounds. Vectors lie along the last axis.
This module does not load numba.
"""

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.rounding import TINY, gamma


@np.errstate(all="ignore")
def length(x: Floats, order: float) -> Floats:
    """Bound ‖x‖ from above, within gamma(2n + 16). Scaling by the peak keeps squares in range."""
    peak = np.abs(x).max(axis=-1, initial=0.0)
    scaled = np.linalg.norm(x / np.where(peak > 0, peak, 1.0)[..., None], order, axis=-1)
    return np.asarray(peak * scaled * (1 + gamma(x.shape[-1] + 8)) + TINY * (peak > 0))


class Norm(NamedTuple):
    """A ball around the origin: the δ with ‖δ‖ ≤ radius, in the norm of this `order`, 1 or 2."""

    order: int
    radius: float

    def support(self, weights: Floats) -> Floats:
        """Bound the support function, the greatest weights·δ, by the dual norm."""
        dual = length(weights, 2 if self.order == 2 else np.inf)
        return np.asarray(self.radius * dual * (1 + gamma(1)) + TINY)

    def times(self, factor: float) -> "Norm":
        """Return a ball around the image under a map that stretches by at most this factor."""
        return self._replace(radius=float(self.radius * factor * (1 + gamma(4)) + TINY))

    def plus(self, other: "Norm") -> "Norm":
        """Return a ball around the Minkowski sum. A 1-ball lies in the 2-ball of its radius."""
        return Norm(max(self.order, other.order), self.radius + other.radius).times(1.0)

    def holds(self, other: "Norm") -> bool:
        """Tell whether the other ball is sure to lie inside this one."""
        return other.order <= self.order and other.radius <= self.radius

    @np.errstate(all="ignore")
    def nearest(self, x: Floats) -> Floats:
        """Project x onto the ball, drawn in so that no rounding takes the result outside.

        That includes the rounding of a radius that was itself worked out from so many values.
        """
        radius = self.radius * (1 - gamma(8 * x.shape[-1] + 1024))
        if self.order == 1:  # Take the same amount off every magnitude.
            falling = -np.sort(-np.abs(x), axis=-1)
            amounts = (falling.cumsum(axis=-1) - radius) / np.arange(1, x.shape[-1] + 1)
            amount = amounts.max(axis=-1, keepdims=True, initial=0.0)
            x = np.sign(x) * np.maximum(np.abs(x) - amount, 0.0)
        return np.asarray(x * np.fmin(radius / length(x, self.order), 1.0)[..., None])


def _top_eigenvalue(rows: Floats) -> float:
    """Prove an upper bound on the largest eigenvalue of rows @ rows.T."""
    rows = min(rows, rows.T, key=len)
    gram = rows @ rows.T
    guess = float(np.linalg.eigvalsh(gram)[-1]) * (1 + 1e-6)
    try:
        # It succeeds only if the matrix is positive semidefinite, up to the rounding added below.
        np.linalg.cholesky(guess * np.eye(len(gram)) - gram)
    except np.linalg.LinAlgError:
        guess = float(np.trace(gram))
    # The product and the factorisation each err by under n·γ times the largest eigenvalue.
    return guess * (1 + 4 * len(gram) * gamma(sum(rows.shape) + 16))


def spectral_norm(matrix: Floats) -> float:
    """Bound the largest singular value from above."""
    scale = float(np.abs(matrix).max(initial=0.0))
    if not 1e-100 < scale < 1e100:
        return 2 * matrix.size * scale + TINY
    return float(np.sqrt(_top_eigenvalue(matrix / scale)) * scale)


def diagonal_majorant(matrix: Floats) -> Floats:
    """Find d with a small sum such that ‖matrix @ δ‖² ≤ Σ dᵢδᵢ² for every δ.

    For any positive w, d = w·σ_max(matrix / √w)² will do. Powers of the columns' norms follow the
    window: the first power is exact for a single row, and the second for a projection.
    """
    scale = float(np.abs(matrix).max(initial=0.0))
    if not 1e-100 < scale < 1e100:
        return np.full(matrix.shape[1], 2 * matrix.size * scale * scale + TINY)
    unit = matrix / scale
    norms = np.maximum(np.linalg.norm(unit, axis=0), 1e-6)
    shapes = [norms**power for power in (1.0, 1.3, 1.6, 2.0)]
    candidates = [w * _top_eigenvalue(unit / np.sqrt(w)) for w in shapes]
    return np.asarray(min(candidates, key=np.sum) * scale * scale)
