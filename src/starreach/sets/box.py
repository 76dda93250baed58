"""A box of inputs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError


@dataclass(frozen=True, eq=False)
class Box:
    """{x : lower ≤ x ≤ upper}, exactly as these float64 numbers say."""

    lower: Floats
    upper: Floats

    def __post_init__(self) -> None:
        for name in ("lower", "upper"):
            object.__setattr__(self, name, np.array(getattr(self, name), np.float64, order="C"))
        if self.lower.shape != self.upper.shape:
            raise InputError(f"the bounds have shapes {self.lower.shape} and {self.upper.shape}")
        if not (np.isfinite(self.lower).all() and np.isfinite(self.upper).all()):
            raise InputError("a bound of the input box is NaN or infinite")
        if (self.lower > self.upper).any():
            raise InputError("a lower bound of the input box is above its upper bound")

    @property
    def centre(self) -> Floats:
        return np.clip(self.lower / 2 + self.upper / 2, self.lower, self.upper)

    def contains(self, x: Array) -> bool:
        return bool(((self.lower <= x) & (x <= self.upper)).all())

    def snap(self, x: Array, dtype: DTypeLike) -> Array | None:
        """The point of this type nearest to x inside the box, or None if the box holds none."""
        with np.errstate(over="ignore"):
            point = np.clip(x.reshape(self.lower.shape), self.lower, self.upper).astype(dtype)
        infinity = np.array(np.inf, dtype)
        point = np.where(point < self.lower, np.nextafter(point, infinity), point)
        point = np.where(point > self.upper, np.nextafter(point, -infinity), point)
        return point if self.contains(point) else None
