"""Division of each row by its own length, which is the non-linear part of LayerNorm and RMSNorm.

The mean, the gain and the bias stay affine operations. docs/attention.md has the derivation.
"""

from dataclasses import dataclass

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.rounding import TINY
from starreach.relaxations.functions import FLOAT32_RANGE
from starreach.relaxations.vectors import (
    Linearisation,
    OperandSet,
    VectorFunction,
    about_centre,
    ellipsoids,
    rounding,
)

#: The model's steps scale a partial sum of the squares by at most this, either way.
MAX_GROWTH = 1e6
#: The same for a gain that the model applies before it divides.
MAX_GAIN = 1e12
#: Only ranges are used where the row may shrink by more than this share along itself.
MAX_RADIAL = 0.9
#: Past this magnitude, sums of squares may overflow float64.
MAX_SIZE = 1e100


def _inverse_length(tau: Floats, rho: Floats, radial_size: Floats) -> tuple[Floats, Floats, Floats]:
    """Choose κ, and bound 1/√((1 + t)² + r²) + κ·t for |t| ≤ tau and 0 ≤ r ≤ rho.

    Where that is convex in t, κ makes it least at t = 0. κ is 0 if its cost, κ·radial_size, is more
    than it takes off the range.
    """
    kappa, most = (1 + rho**2) ** -1.5, 1 / (1 - tau)
    plain, tilted = 1 / np.hypot(1 + tau, rho), 1 / np.hypot(1, rho)
    pays = (rho < 1.4 * (1 - tau)) & (kappa * (radial_size - tau) < tilted - plain)  # 1.4 < √2
    return kappa * pays, np.where(pays, tilted, plain), most - pays * kappa * tau


@dataclass(frozen=True, eq=False)
class Normalisation(VectorFunction):
    """The function x / √(weight·Σx² + epsilon) along each row.

    Attributes:
        weight: The factor on the sum of squares, which is 1/n in a mean.
        epsilon: The positive constant under the root.
        roundings: The most times that the model rounds a square on its way to a result.
        less_mean: Whether the model takes (weight·Σx)² from the squares, as far as 0. That counts
            as slack, which suits rows whose mean has been taken out.
    """

    weight: float
    epsilon: float
    roundings: int
    less_mean: bool = False

    has_shapes = True

    def _greatest(self, lower: Floats, upper: Floats) -> Floats:
        """Bound the results from above. Each rises with its operand, and nears 0 as others grow."""
        exact = rounding(lower.shape[1] + self.roundings)
        least, most = np.clip(0, lower, upper) ** 2, np.maximum(-lower, upper) ** 2
        rest = np.where(
            upper > 0,
            np.maximum(least.sum(axis=1, keepdims=True) * (1 - exact) - least, 0),
            most.sum(axis=1, keepdims=True) * (1 + exact) - most,
        )
        value = upper / np.sqrt(self.weight * (upper**2 + rest) + self.epsilon)
        return np.asarray(value + exact * np.abs(value) + TINY)

    def _least_power(self, x: OperandSet) -> Floats:
        """Return each row's least weighted sum of squares within its bounds, up to rounding."""
        squares = np.clip(0, x.lower, x.upper) ** 2
        return np.asarray(self.weight * squares.sum(axis=1, keepdims=True))

    def _execution_error(self, x: OperandSet, size: Floats, unit: float, tiny: float) -> Floats:
        """Bound the model's rounding. All terms are positive, so it is relative to the result."""
        if not unit:
            return np.zeros_like(size)
        steps = x.terms * self.roundings
        # Underflow is weighed against the least total under the root. Half covers its rounding.
        least = self.epsilon + (0.0 if self.less_mean else 0.5) * self._least_power(x)
        relative = 2 * self.roundings * unit + steps * tiny * MAX_GROWTH / least
        total = self.weight * (x.size**2).sum(axis=1, keepdims=True) + self.epsilon
        safe = (relative < 0.1) & (total * MAX_GROWTH * tiny < FLOAT32_RANGE)
        lost = tiny * MAX_GAIN * (1 + x.size + least**-0.5)  # in a product with a gain
        return np.where(safe, relative * size + lost, np.inf)

    def _growth(self, x: OperandSet, unit: float, tiny: float) -> Floats:
        """Bound the share by which the results may grow if the mean's square is subtracted."""
        loose, ones = rounding(x.terms + self.roundings) + 2 * self.roundings * unit, x.size**0
        total = np.abs(x.centre.sum(axis=1, keepdims=True)) + x.support(ones[:, None])
        total += loose * (x.size + np.abs(x.centre)).sum(axis=1, keepdims=True)
        square = (self.weight * total + x.terms * self.roundings * tiny * MAX_GROWTH) ** 2 + tiny
        least = self._least_power(x)
        # Halving the squares and doubling the mean's is ample for their rounding.
        share = 2 * square / (np.maximum(least / 2 - 2 * square, 0) + self.epsilon)
        return np.asarray(np.minimum(share / 2, np.sqrt(share)))  # ≥ √(1 + share) − 1

    def linearise(
        self, x: OperandSet, y: OperandSet | None, unit: float, tiny: float
    ) -> Linearisation:
        """Relax the function as a part of a unit vector, with epsilon as one more coordinate.

        With u the centre's direction and σ its length, the row is σ·((1 + t)·u + h), where h is at
        right angles to u. The unit vector is ((1 + t)·u + h)/N, with N² = (1 + t)² + ‖h‖².
        """
        exact, gain = rounding(x.terms + self.roundings), self.weight**-0.5
        floor = self.epsilon / self.weight
        sigma = np.sqrt((x.centre**2).sum(axis=1, keepdims=True) + floor)
        sigma[~(sigma < MAX_SIZE)] = np.nan
        u = x.centre / sigma
        across = (np.eye(x.terms) - u[:, :, None] * u[:, None, :]) / sigma[..., None]
        whole = x.shapes()
        shapes = ellipsoids.mapped(across, whole)
        doubt = exact * (1 + np.linalg.norm(x.deviation, axis=1, keepdims=True) / sigma)
        tau = x.support((u / sigma)[:, None]) + doubt
        tau[tau > MAX_RADIAL] = np.nan
        rho = np.hypot(ellipsoids.largest_norms(shapes)[:, None], tau * floor**0.5 / sigma) + doubt
        cosine = (1 - tau) / np.hypot(1 - tau, rho)  # the least (1 + t)/N
        # t·h is in an ellipsoid around half their covariance, half as wide as if they were apart.
        along = (whole @ (u / sigma)[..., None])[..., 0]
        extent = (ellipsoids.half_widths(whole) ** 2).sum(axis=1, keepdims=True) / sigma**2
        radial_size = np.sqrt(
            np.abs((along * u / sigma).sum(axis=1, keepdims=True)) + exact * extent
        )
        kappa, least, most = _inverse_length(tau, rho, radial_size)
        shift = kappa / 2 * (across @ along[..., None])[..., 0]
        doubt = doubt / (1 - tau) + kappa * (doubt * (2 + rho) + exact * extent)
        radial = ellipsoids.around((gain * (1 - cosine) / 2 * u)[..., None])
        swing = (gain * (kappa * radial_size + most - least) / 2)[..., None]
        lower, upper = -self._greatest(-x.upper, -x.lower), self._greatest(x.lower, x.upper)
        limit = np.where(np.isfinite(x.size).all(axis=1, keepdims=True), gain * (1 + exact), np.nan)
        tame = x.size.max(axis=1, keepdims=True) < MAX_SIZE
        lower, upper = np.where(tame, lower, -limit), np.where(tame, upper, limit)
        size = np.maximum(-lower, upper)
        slack = self._execution_error(x, size, unit, tiny)
        if self.less_mean:
            slack = slack + (size + slack) * self._growth(x, unit, tiny)
        return about_centre(
            x,
            None,
            centre=gain * ((1 + cosine) / 2 * u - shift),
            gradient=(gain * (least + most) / 2)[..., None] * across,
            shapes=ellipsoids.added(radial, swing**2 * shapes),
            error=np.broadcast_to(gain * doubt, u.shape),
            lower=lower,
            upper=upper,
            slack=slack,
        )
