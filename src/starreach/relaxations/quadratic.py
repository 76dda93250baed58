"""A bound on a convex quadratic over a box. docs/relaxations.md has the derivation."""

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.rounding import TINY, gamma


def _top_eigenvalue(rows: Floats) -> float:
    """A proved upper bound on the largest eigenvalue of rows @ rows.T."""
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
    """An upper bound on the largest singular value."""
    scale = float(np.abs(matrix).max(initial=0.0))
    if not 1e-100 < scale < 1e100:
        return 2 * matrix.size * scale + TINY
    return float(np.sqrt(_top_eigenvalue(matrix / scale)) * scale)


def diagonal_majorant(matrix: Floats) -> Floats:
    """d with ‖matrix @ δ‖² ≤ Σ dᵢδᵢ² for every δ, and a small sum.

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
