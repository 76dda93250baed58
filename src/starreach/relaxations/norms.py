"""Balls of the 1-norm and the 2-norm around the origin. Vectors lie along the last axis."""

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.rounding import TINY, gamma


@np.errstate(all="ignore")
def length(x: Floats, order: float) -> Floats:
    """An upper bound on ‖x‖, within gamma(2n + 16). Dividing by the peak keeps squares in range."""
    peak = np.abs(x).max(axis=-1, initial=0.0)
    scaled = np.linalg.norm(x / np.where(peak > 0, peak, 1.0)[..., None], order, axis=-1)
    return np.asarray(peak * scaled * (1 + gamma(x.shape[-1] + 8)) + TINY * (peak > 0))


class Norm(NamedTuple):
    """The δ with ‖δ‖ ≤ radius, in the norm of this `order`, 1 or 2."""

    order: int
    radius: float

    def reach(self, weights: Floats) -> Floats:
        """An upper bound on weights·δ, by the dual norm."""
        dual = length(weights, 2 if self.order == 2 else np.inf)
        return np.asarray(self.radius * dual * (1 + gamma(1)) + TINY)

    def times(self, factor: float) -> "Norm":
        """The ball around its image under a map that stretches by at most this factor."""
        return self._replace(radius=float(self.radius * factor * (1 + gamma(4)) + TINY))

    def plus(self, other: "Norm") -> "Norm":
        """The ball around the sums. A 1-ball lies in the 2-ball of its radius."""
        return Norm(max(self.order, other.order), self.radius + other.radius).times(1.0)

    def holds(self, other: "Norm") -> bool:
        return other.order <= self.order and other.radius <= self.radius

    @np.errstate(all="ignore")
    def nearest(self, x: Floats) -> Floats:
        """The nearest point of the ball, drawn in so that no rounding takes it outside.

        That includes the rounding of a radius that was itself worked out from so many values.
        """
        radius = self.radius * (1 - gamma(8 * x.shape[-1] + 1024))
        if self.order == 1:  # Take the same amount off every magnitude.
            falling = -np.sort(-np.abs(x), axis=-1)
            amounts = (falling.cumsum(axis=-1) - radius) / np.arange(1, x.shape[-1] + 1)
            amount = amounts.max(axis=-1, keepdims=True, initial=0.0)
            x = np.sign(x) * np.maximum(np.abs(x) - amount, 0.0)
        return np.asarray(x * np.fmin(radius / length(x, self.order), 1.0)[..., None])
