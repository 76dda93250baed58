"""The set that an operand of a vector function lies in, in a form that any abstract domain can
give.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.rounding import TINY, gamma
from starreach.relaxations.balls import ORDER, SHARED, START, STOP, ball_norms
from starreach.relaxations.norms import Norm
from starreach.relaxations.vectors import ellipsoids


@dataclass(frozen=True, eq=False)
class Spread:
    """A matrix of values [row, term] in a zonotope and in a box.

    Each value is within `error` of centre + rows·α, and lies from `lower` to `upper`. The noise
    symbols α are in [−1, 1]ᵐ, and each run of them that `balls` names is in a unit ball. `radius`
    bounds Σ|rows|. `gather` returns the rows and the balls, and is called only if they are needed.
    """

    centre: Floats
    error: Floats
    radius: Floats
    lower: Floats
    upper: Floats
    gather: Callable[[], tuple[Array, Ints]]
    #: Whether any of the balls may be that of a set's noise.
    shared: bool = False

    @cached_property
    def generators(self) -> tuple[Array, Ints]:
        """The rows [row, term, noise symbol], and the balls as in `relaxations.balls`."""
        return self.gather()

    @property
    def terms(self) -> int:
        return int(self.centre.shape[1])

    @cached_property
    def size(self) -> Floats:
        """An upper bound on each magnitude."""
        return np.maximum(-self.lower, self.upper)

    @cached_property
    def deviation(self) -> Floats:
        """An upper bound on each distance from the centre."""
        return np.maximum(self.upper - self.centre, self.centre - self.lower) * (1 + gamma(1))

    def transposed(self) -> "Spread":
        names = ("centre", "error", "radius", "lower", "upper")
        return replace(
            self,
            **{name: getattr(self, name).T for name in names},
            gather=lambda: (self.generators[0].swapaxes(0, 1), self.generators[1]),
        )

    def support(self, weights: Floats) -> Floats:
        """Bound |weights[r] @ (values[r] − centre[r])| for each row r.

        Args:
            weights: Directions, [row, direction, term].

        Returns:
            The support function in each direction, [row, direction], rounding included.
        """
        rows, balls = self.generators
        unit, tiny = ellipsoids.limits(rows)
        mapped, norms = weights.astype(rows.dtype) @ rows, np.empty(weights.shape[:2])
        ball_norms(mapped.reshape(norms.size, rows.shape[2]), balls, norms.reshape(-1))
        carried = self.error + 2 * (self.terms + 2) * unit * self.radius
        lost = 2 * tiny * (self.radius.sum(axis=1, keepdims=True) + rows[0].size)
        sizes = np.abs(weights)
        by_rows = norms + (sizes @ (carried + tiny * rows.shape[2])[..., None])[..., 0] + lost
        by_ranges = (sizes @ self.deviation[..., None])[..., 0]
        return np.asarray(np.fmin(by_rows, by_ranges) * (1 + gamma(self.terms + 8)) + TINY)

    def parted(self) -> tuple[Floats, Floats, Norm | None]:
        """Split the first row into a middle, a radius for each value, and perhaps a norm ball.

        The ball's generators D stretch a 1-norm by at most ‖D‖₁, and a 2-norm by √(‖D‖₁·‖D‖∞). Both
        are exact for the inputs themselves.
        """
        lower, upper = self.lower[0], self.upper[0]
        if self.shared and len(runs := self.generators[1][self.generators[1][:, SHARED] > 0]):
            sizes = np.abs(self.generators[0][0], dtype=np.float64)
            inside, grow = np.zeros(sizes.shape[1]), 1 + gamma(sum(sizes.shape))
            for start, stop in runs[:, [START, STOP]].tolist():
                inside[start:stop] = 1.0
            order, stretch = int(runs[0, ORDER]), (sizes.sum(axis=0) * inside).max()
            if order == 2:
                stretch = np.sqrt(stretch) * np.sqrt((sizes @ inside).max())
            rest = (sizes @ (1 - inside) + self.error[0]) * grow
            return self.centre[0], rest, Norm(order, float(stretch * grow))
        middle = lower / 2 + upper / 2
        return middle, np.maximum(upper - middle, middle - lower) * (1 + gamma(1)), None

    def shapes(self) -> Floats:
        """Return an ellipsoid for each row that holds its deviations from the centre."""
        return ellipsoids.added(
            ellipsoids.around(*self.generators), ellipsoids.around_box(self.error)
        )
