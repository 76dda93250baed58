"""Functions of whole vectors, and their linearisations. docs/attention.md has the derivations.

An operation reads a matrix x, and perhaps a matrix y. Row r of its result depends on x[r] and on
all of y. A new function is a subclass of `VectorFunction`, which every engine then takes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.rounding import TINY, down, gamma, up
from starreach.relaxations.vectors import ellipsoids
from starreach.relaxations.vectors.spread import Spread

#: A float32 value past this may overflow.
FLOAT32_MAX = 3e38


class Linearisation(NamedTuple):
    """For the model's own result `out`, some β with ‖β‖₂ ≤ 1, and each row r:

        low[r] ≤ out[r] − gradient[r] @ x[r] − (mixing @ y)[r] − √shapes[r] @ β ≤ high[r]

    and lower ≤ out ≤ upper. The result is within `slack` of the function's formula. Where nothing
    is known, the bounds are not finite.
    """

    gradient: Floats
    low: Floats
    high: Floats
    lower: Floats
    upper: Floats
    slack: Floats
    mixing: Floats | None = None
    shapes: Floats | None = None
    #: For a function of one row: a further term budget·β in place of the ellipsoid, ‖β‖₁ ≤ 1.
    budget: Floats | None = None

    def linear(self, x: Floats, y: Floats | None) -> Floats:
        """The linear part at these operands."""
        total = (self.gradient @ x[..., None])[..., 0]
        return np.asarray(total if self.mixing is None or y is None else total + self.mixing @ y)

    def of(self, fact: Callable[[Spread], Floats], x: Spread, y: Spread | None) -> Floats:
        """The linear part at the same fact of each operand."""
        return self.linear(fact(x), None if y is None else fact(y))

    def ball_radii(self) -> Floats:
        """Return the half-widths [row, result] of the box around the remainder's ball, or zeros."""
        if self.shapes is not None:
            return ellipsoids.half_widths(self.shapes)
        return np.zeros(self.low.shape) if self.budget is None else self.budget

    def remainder_box(self) -> tuple[Floats, Floats]:
        """Return bounds [row, result] on the whole remainder, for a domain that keeps no balls."""
        if self.shapes is None and self.budget is None:
            return self.low, self.high
        radii = self.ball_radii()
        return down(self.low - radii), up(self.high + radii)

    def magnitudes(self) -> "Linearisation":
        """The same with the magnitude of each coefficient of the linear part."""
        mixing = None if self.mixing is None else np.abs(self.mixing)
        return self._replace(gradient=np.abs(self.gradient), mixing=mixing)


class VectorFunction(ABC):
    #: Whether a part of its remainder is an ellipsoid, `Linearisation.shapes`.
    has_shapes: ClassVar[bool] = False
    #: Whether it may have a `Linearisation.budget`.
    has_budget: ClassVar[bool] = False
    #: Over the reals, every result lies in this range.
    codomain: ClassVar[tuple[float, float]] = (-np.inf, np.inf)
    #: Whether each row of the result is a probability distribution.
    is_distribution: ClassVar[bool] = False

    def width(self, terms: int, columns: int) -> int:
        """The length of a row of the result, where x has `terms` columns and y has `columns`."""
        return columns or terms

    def limited(self, result: int, lower: float, upper: float) -> "VectorFunction":
        """Return the function on a branch where one result lies in this range.

        A function that can use that to tighten its relaxation overrides this.
        """
        return self

    @abstractmethod
    def linearise(self, x: Spread, y: Spread | None, unit: float, tiny: float) -> Linearisation:
        """Over these operands, for a model that runs with this unit roundoff and underflow."""


class Primitive(VectorFunction):
    """A function that graphs hold, and the attack runs. The others are fused, for bounds alone.

    Leading axes of x and y count points.
    """

    @abstractmethod
    def value(self, x: Floats, y: Floats) -> Floats: ...

    @abstractmethod
    def pullback(self, x: Floats, y: Floats, adjoint: Floats) -> tuple[Floats, Floats]:
        """The gradients of Σ adjoint·value with respect to x and y."""


def rounding(terms: int) -> float:
    """Covers a chain of eight sums of so many terms, and thousands of roundings besides.

    It is relative to the same expression with each term replaced by its magnitude.
    """
    return 16 * gamma(terms + 1024)


def about_centre(
    x: Spread,
    y: Spread | None,
    *,
    centre: Floats,
    gradient: Floats,
    error: Floats,
    lower: Floats,
    upper: Floats,
    slack: Floats,
    mixing: Floats | None = None,
    shapes: Floats | None = None,
) -> Linearisation:
    """From: the formula is centre + the linear part of the deviations + the ellipsoid ± error.

    `lower` and `upper` bound the formula. They alone describe a row for which they say more, or
    whose other parts are not finite.
    """
    plain = Linearisation(gradient, centre, centre, lower, upper, slack, mixing)
    offset = centre - plain.of(lambda v: v.centre, x, y)
    size = plain.magnitudes().of(lambda v: np.abs(v.centre), x, y) + np.abs(centre)
    error = error + slack + rounding(x.terms) * (size + error + slack) + TINY
    pad = slack + gamma(4) * (slack + np.maximum(-lower, upper)) + TINY
    lower, upper = np.where(slack == 0, [lower, upper], [lower - pad, upper + pad])
    remainder = error if shapes is None else error + ellipsoids.half_widths(shapes)
    # The test is false for NaN. The remainder may be the wider when both are only rounding.
    kept = (remainder.sum(axis=1) <= (upper - lower).sum(axis=1))[:, None]
    return Linearisation(
        np.where(kept[..., None], gradient, 0.0),
        np.where(kept, offset - error, lower),
        np.where(kept, offset + error, upper),
        lower,
        upper,
        slack,
        None if mixing is None else np.where(kept, mixing, 0.0),
        None if shapes is None else np.where(kept[..., None], shapes, 0.0),
    )
