"""Division of each row by its own length, which is the heart of LayerNorm and RMSNorm."""

from dataclasses import dataclass

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.rounding import TINY
from starreach.relaxations.vectors import (
    FLOAT32_MAX,
    Linearisation,
    VectorFunction,
    about_centre,
    ellipsoids,
    rounding,
)
from starreach.relaxations.vectors.spread import Spread

#: The model's steps scale a partial sum of the squares by at most this, either way.
MAX_GROWTH = 1e6
#: Only ranges are used where the row may shrink by more than this share along itself.
MAX_RADIAL = 0.9
#: Past this magnitude, sums of squares may overflow float64.
MAX_SIZE = 1e100


@dataclass(frozen=True, eq=False)
class Normalisation(VectorFunction):
    """x / √(weight·Σx² + epsilon). The model rounds each square at most `roundings` times."""

    weight: float
    epsilon: float
    roundings: int

    has_shapes = True

    def _greatest(self, lower: Floats, upper: Floats) -> Floats:
        """Each result rises with its own operand, and nears 0 as the others grow."""
        exact = rounding(lower.shape[1] + self.roundings)
        least, most = np.clip(0, lower, upper) ** 2, np.maximum(-lower, upper) ** 2
        rest = np.where(
            upper > 0,
            np.maximum(least.sum(axis=1, keepdims=True) * (1 - exact) - least, 0),
            most.sum(axis=1, keepdims=True) * (1 + exact) - most,
        )
        value = upper / np.sqrt(self.weight * (upper**2 + rest) + self.epsilon)
        return np.asarray(value + exact * np.abs(value) + TINY)

    def _execution_error(self, x: Spread, size: Floats, unit: float, tiny: float) -> Floats:
        """All the terms are positive, so the result errs in proportion to itself."""
        if not unit:
            return np.zeros_like(size)
        steps = x.terms * self.roundings
        relative = 2 * self.roundings * unit + steps * tiny * MAX_GROWTH / self.epsilon
        total = self.weight * (x.size**2).sum(axis=1, keepdims=True) + self.epsilon
        safe = (relative < 0.1) & (total * MAX_GROWTH < FLOAT32_MAX)
        return np.where(safe, relative * size + tiny, np.inf)

    def linearise(self, x: Spread, y: Spread | None, unit: float, tiny: float) -> Linearisation:
        """Epsilon is one more coordinate, so the result is a part of a unit vector, times `gain`.

        With u the centre's direction and σ its length, the row is σ·((1 + t)·u + h), where h is
        at right angles to u. The unit vector is ((1 + t)·u + h)/N, with N² = (1 + t)² + ‖h‖².
        """
        exact, gain = rounding(x.terms + self.roundings), self.weight**-0.5
        floor = self.epsilon / self.weight
        sigma = np.sqrt((x.centre**2).sum(axis=1, keepdims=True) + floor)
        sigma[~(sigma < MAX_SIZE)] = np.nan
        u = x.centre / sigma
        across = (np.eye(x.terms) - u[:, :, None] * u[:, None, :]) / sigma[..., None]
        shapes = ellipsoids.mapped(across, x.shapes())
        doubt = exact * (1 + np.linalg.norm(x.deviation, axis=1, keepdims=True) / sigma)
        tau = x.reach((u / sigma)[:, None]) + doubt
        tau[tau > MAX_RADIAL] = np.nan
        rho = np.hypot(ellipsoids.largest_norms(shapes)[:, None], tau * floor**0.5 / sigma) + doubt
        cosine = (1 - tau) / np.hypot(1 - tau, rho)  # the least (1 + t)/N
        least, most = 1 / np.hypot(1 + tau, rho), 1 / (1 - tau)  # of 1/N
        radial = ellipsoids.around((gain * (1 - cosine) / 2 * u)[..., None])
        swing = (gain * (most - least) / 2)[..., None]
        lower, upper = -self._greatest(-x.upper, -x.lower), self._greatest(x.lower, x.upper)
        limit = np.where(np.isfinite(x.size).all(axis=1, keepdims=True), gain * (1 + exact), np.nan)
        tame = x.size.max(axis=1, keepdims=True) < MAX_SIZE
        lower, upper = np.where(tame, lower, -limit), np.where(tame, upper, limit)
        return about_centre(
            x,
            None,
            centre=gain * (1 + cosine) / 2 * u,
            gradient=(gain * (least + most) / 2)[..., None] * across,
            shapes=ellipsoids.added(radial, swing**2 * shapes),
            error=np.broadcast_to(gain * doubt * most, u.shape),
            lower=lower,
            upper=upper,
            slack=self._execution_error(x, np.maximum(-lower, upper), unit, tiny),
        )
