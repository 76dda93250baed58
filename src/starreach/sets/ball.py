"""A ball of inputs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from starreach.base.arrays import Array, Floats
from starreach.base.rounding import down, up
from starreach.relaxations.norms import Norm
from starreach.sets.box import Box


@dataclass(frozen=True, eq=False)
class Ball:
    """The points within `norm` of the box `core`, which is one point unless there is box noise."""

    core: Box
    norm: Norm

    @property
    def hull(self) -> Box:
        return Box(down(self.core.lower - self.norm.radius), up(self.core.upper + self.norm.radius))

    def nearest(self, x: Floats) -> Floats:
        """The point of the set that is nearest to x, or a hair further in."""
        x = x.reshape(self.core.lower.shape)
        inner = np.clip(x, self.core.lower, self.core.upper)
        step = self.norm.nearest((x - inner).ravel()).reshape(x.shape)
        point = inner + step
        return np.where(np.abs(point - inner) > np.abs(step), np.nextafter(point, inner), point)

    def snap(self, x: Array, dtype: DTypeLike) -> Array | None:
        """A point of this type in the set near x, if one is found. Values round to the core."""
        point = self.nearest(x.astype(np.float64))
        between = Box(np.minimum(point, self.core.lower), np.maximum(point, self.core.upper))
        return between.snap(point, dtype)
