"""Functions of whole vectors, such as softmax, and their linear relaxations.

An operation reads a matrix x, and perhaps a matrix y. Row r of its result depends on x[r] and on
all of y. Everything that the rest of the program needs to know about such a function is an
attribute or a method of its `VectorFunction`, so no abstract domain tests for a class. To add one,
subclass that and have a rule in `ir.vectors` or a method of `Tensor` produce it.

docs/attention.md has the derivations.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.rounding import TINY, down, gamma, up
from starreach.relaxations.balls import ORDER, SHARED, START, STOP, ball_norms
from starreach.relaxations.norms import Norm
from starreach.relaxations.vectors import ellipsoids


@dataclass(frozen=True, eq=False)
class OperandSet:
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

    def transposed(self) -> "OperandSet":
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


class Linearisation(NamedTuple):
    """A linear relaxation of a vector function: a linear part plus a bounded remainder.

    For the model's own result `out`, each row r and some β with ‖β‖₂ ≤ 1,

        low[r] ≤ out[r] − gradient[r] @ x[r] − (mixing @ y)[r] − √shapes[r] @ β ≤ high[r].

    Where nothing is known, the bounds are not finite.

    Attributes:
        gradient: The linear part in x, [row, result, term].
        low: The lower end of the remainder's box, [row, result].
        high: Its upper end.
        lower: A lower bound on `out` itself, [row, result].
        upper: An upper bound on it.
        slack: How far `out` may be from the function's formula, through the model's rounding.
        mixing: The linear part in y, [row, term], if there is a y.
        shapes: The remainder's ellipsoids, [row, result, result], as in `ellipsoids`.
        budget: For a function of one row, in place of an ellipsoid: the remainder has the further
            term budget·β, element by element, with ‖β‖₁ ≤ 1.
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
        """Evaluate the linear part at these operands."""
        total = (self.gradient @ x[..., None])[..., 0]
        return np.asarray(total if self.mixing is None or y is None else total + self.mixing @ y)

    def of(
        self, fact: Callable[[OperandSet], Floats], x: OperandSet, y: OperandSet | None
    ) -> Floats:
        """Evaluate the linear part at the same fact of each operand, such as its centre."""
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
        """Return a copy whose linear part has the magnitude of each coefficient."""
        mixing = None if self.mixing is None else np.abs(self.mixing)
        return self._replace(gradient=np.abs(self.gradient), mixing=mixing)


class VectorFunction(ABC):
    """What the graph's analyses and the abstract domains ask of a vector function."""

    #: Whether a part of its remainder is an ellipsoid, `Linearisation.shapes`.
    has_shapes: ClassVar[bool] = False
    #: Whether it may have a `Linearisation.budget`.
    has_budget: ClassVar[bool] = False
    #: Over the reals, every result lies in this range.
    codomain: ClassVar[tuple[float, float]] = (-np.inf, np.inf)
    #: Whether each row of the result is a probability distribution.
    is_distribution: ClassVar[bool] = False

    def width(self, terms: int, columns: int) -> int:
        """Return the length of a row of results, if x has `terms` columns and y has `columns`."""
        return columns or terms

    def limited(self, result: int, lower: float, upper: float) -> "VectorFunction":
        """Return the function on a branch where one result lies in this range.

        A function that can use that to tighten its relaxation overrides this.
        """
        return self

    @abstractmethod
    def linearise(
        self, x: OperandSet, y: OperandSet | None, unit: float, tiny: float
    ) -> Linearisation:
        """Relax the function on a set of operands.

        Args:
            x: The left operand, [row, term].
            y: The right operand, [term, column], if the function has one.
            unit: The unit roundoff of the arithmetic that the model runs in, or 0 for the reals.
            tiny: What one underflow can lose in that arithmetic.
        """


class Primitive(VectorFunction):
    """A vector function that can be evaluated, so that a graph may hold it.

    The others are made by fusion, and serve only bounds. Leading axes of x and y count points.
    """

    @abstractmethod
    def value(self, x: Floats, y: Floats) -> Floats:
        """Evaluate the function in float64."""

    @abstractmethod
    def pullback(self, x: Floats, y: Floats, adjoint: Floats) -> tuple[Floats, Floats]:
        """Return the gradients of Σ adjoint·value with respect to x and y."""


def rounding(terms: int) -> float:
    """Bound the relative rounding error of any formula here whose sums have so many terms.

    It covers a chain of eight such sums and thousands of roundings besides, relative to the same
    formula with each term replaced by its magnitude.
    """
    return 16 * gamma(terms + 1024)


def about_centre(
    x: OperandSet,
    y: OperandSet | None,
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
    """Build a `Linearisation` from an expansion of the formula about the operands' centres.

    The formula's value must be `centre`, plus the linear part of the operands' deviations, plus a
    point of the ellipsoid, ± `error`. It must lie from `lower` to `upper`. Those bounds alone
    describe a row for which they say more, or whose other parts are not finite. The other arguments
    are as in `Linearisation`.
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
