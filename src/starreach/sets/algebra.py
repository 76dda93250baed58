"""Every operation that a star and a union of stars have in common.

A `Star` has one member and a `StarUnion` has several, so each operation is written once, over the
members. This module checks the user's arguments and keeps the shapes. The maths is in `enclosure`,
`nonlinear` and `splitting`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import product
from os import PathLike
from typing import Any, Self, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.clock import Deadline
from starreach.base.errors import InputError
from starreach.base.reading import real_array
from starreach.relaxations.functions import Fn, Fn2
from starreach.sets import geometry, intervals, nonlinear, storage
from starreach.sets.enclosure import Enclosure
from starreach.sets.predicate import Predicate
from starreach.sets.splitting import Piecewise

Operand: TypeAlias = "StarSet | ArrayLike"


class StarSet(ABC):
    """The base class of `Star` and `StarUnion`.

    A set never changes. Every operation returns a set that holds every exact result, whatever the
    rounding. The result is a union if an operand is one.
    """

    __array_ufunc__ = None  # This makes numpy leave `array + star` and `matrix @ star` to us.

    shape: tuple[int, ...]
    #: For the engines: the flat sets that it is the union of.
    members: tuple[Enclosure, ...]
    exact = True
    #: Two unions with the same token here come from one splitting, and correspond member by member.
    _splitting: object = None

    @staticmethod
    @abstractmethod
    def _assembled(
        members: Sequence[Enclosure], shape: tuple[int, ...], exact: bool, splitting: object
    ) -> Any:
        """Make a `Star` if `splitting` is None, and otherwise a `StarUnion`."""

    def with_members(
        self, members: Sequence[Enclosure], shape: tuple[int, ...] | None = None, exact: bool = True
    ) -> Self:
        """For the engines: return a set like this one, whose members correspond to its own."""
        shape = self.shape if shape is None else shape
        return cast(Self, self._assembled(members, shape, exact and self.exact, self._splitting))

    def _uncut(self) -> Sequence[Enclosure]:
        """Return the members, with any interval that an exact union must keep as constraints."""
        if self._splitting is None or not self.exact:
            return self.members
        return [x.explicit() for x in self.members]

    @staticmethod
    def _combined(
        sets: Sequence[StarSet],
        function: Callable[..., Enclosure],
        shape: tuple[int, ...],
        *,
        exact: bool = True,
        independent: bool = False,
    ) -> Any:
        """Apply a function to each choice of one member from every set that can occur together."""
        unions = {id(s._splitting): s for s in sets if s._splitting is not None}
        if not unions:
            member = function(*[s.members[0] for s in sets])
            return sets[0]._assembled([member], shape, True, None)
        keys = list(range(len(sets))) if independent else [id(s._splitting) for s in sets]
        counts = {key: len(s.members) for key, s in zip(keys, sets, strict=True)}
        members, operands = [], [s._uncut() for s in sets]
        for choice in product(*map(range, counts.values())):
            chosen = dict(zip(counts, choice, strict=True))
            members.append(
                function(*(x[chosen[key]] for key, x in zip(keys, operands, strict=True)))
            )
        splitting = next(iter(unions.values()))._splitting
        if independent or len(unions) > 1:
            members, splitting = [x for x in members if not x.is_empty()] or members[:1], object()
        # Members of unions that are not known to correspond are paired in every way.
        exact &= all(s.exact for s in sets) and (independent or len(unions) == 1)
        return sets[0]._assembled(members, shape, exact, splitting)

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return len(self.members[0])

    # Moving coordinates

    def _move(self, function: Callable[[Ints], Any]) -> Self:
        index = np.asarray(function(np.arange(self.size).reshape(self.shape)))
        return self.with_members([x.take(index.ravel()) for x in self._uncut()], index.shape)

    def reshape(self, *shape: Any) -> Self:
        """Return the same set in another shape, as in numpy."""
        return self._move(lambda positions: positions.reshape(*shape))

    def transpose(self, *axes: Any) -> Self:
        """Return the same set with its axes in another order, as in numpy."""
        return self._move(lambda positions: positions.transpose(*axes))

    def project(self, index: Any) -> Self:
        """Return the projection on some coordinates, which are indexed as in numpy."""
        return self._move(lambda positions: positions[index])

    @staticmethod
    def concatenate(stars: Sequence[StarSet], axis: int = 0) -> Any:
        """Join the sets along an axis. Shared variables stay shared."""
        tops = np.cumsum([0, *(star.size for star in stars)])
        blocks = [t + np.arange(s.size).reshape(s.shape) for t, s in zip(tops, stars, strict=False)]
        try:
            index = np.concatenate([np.atleast_1d(block) for block in blocks], axis)
        except ValueError as error:
            raise InputError(f"the stars cannot be joined: {error}") from None
        return StarSet._combined(
            stars, lambda *x: Enclosure.stack(x).take(index.ravel()), index.shape
        )

    def _binary(
        self, function: Callable[[Enclosure, Enclosure], Enclosure], other: Operand, **how: bool
    ) -> Any:
        """Apply a function of two flat sets, after broadcasting as in numpy."""
        if not isinstance(other, StarSet):
            point = real_array(other, "the operand")
            other = cast(
                StarSet, self._assembled([Enclosure.point(point.ravel())], point.shape, True, None)
            )
        pair = [self, other]
        if self.shape != other.shape:
            shape = broadcast(np.empty(self.shape), np.empty(other.shape))[0].shape
            pair = [s._move(lambda positions: np.broadcast_to(positions, shape)) for s in pair]
        return self._combined(pair, function, pair[0].shape, **how)

    # Linear maps and cuts, which are exact up to rounding

    def affine_map(self, weight: ArrayLike, bias: ArrayLike = 0.0) -> Self:
        """Return {weight @ x + bias}, with x flattened. `weight @ star` is this with no bias."""
        matrix, offset = rows_of(weight, bias, self.size, "the weight", "the bias")
        return self.with_members([x.mapped(matrix, offset) for x in self._uncut()], offset.shape)

    def __rmatmul__(self, weight: ArrayLike) -> Self:
        return self.affine_map(weight)

    def __neg__(self) -> Self:
        return self.with_members([-x for x in self.members])

    def __add__(self, other: Operand) -> Any:
        """Return {x(α) + y(α)}: a variable that both sets have takes the same value in both."""
        return self._binary(Enclosure.plus, other)

    def __sub__(self, other: Operand) -> Any:
        return self._binary(lambda x, y: x + -y, other)

    def __rsub__(self, other: ArrayLike) -> Any:
        return -self + other

    def minkowski_sum(self, other: Operand) -> Any:
        """Return {x + y : x ∈ self, y ∈ other}, with x and y independent whatever they share."""
        return self._binary(
            lambda x, y: x.plus(y.renamed(), disjoint=True), other, independent=True
        )

    def intersect(self, normal: ArrayLike, limit: ArrayLike) -> Self:
        """Return the part where normal @ x ≤ limit, with x flattened. Each row is a half-space."""
        matrix, limits = rows_of(normal, limit, self.size, "the normal", "the limit")

        def cut(x: Enclosure) -> Enclosure:
            if (intervals.mapped(matrix, x.lower, x.upper)[0] > limits).any():
                return x.given(Predicate.impossible())
            return x.explicit().given(Predicate.nonpositive(x.forms.mapped(matrix, -limits)))

        return self.with_members([cut(x) for x in self.members])

    def within(self, lower: ArrayLike, upper: ArrayLike) -> Self:
        """Return the part inside a box, whose sides may be infinite."""
        sides = real_array(lower, "lower", infinite=True), real_array(upper, "upper", infinite=True)
        low, high = (side.ravel() for side in broadcast(*sides, shape=self.shape))
        return self.with_members([x.within(low, high) for x in self.members])

    def _peer(self, other: object) -> Any:
        """Check that the other operand of an operation on whole sets is a set like this one."""
        if not isinstance(other, StarSet):
            raise InputError("the other set must be a Star or a StarUnion")
        if other.shape != self.shape:
            raise InputError(f"the sets have the shapes {self.shape} and {other.shape}")
        return other

    def __and__(self, other: StarSet) -> Any:
        """Return the points that lie in both sets, over the variables of the first."""
        return self._binary(Enclosure.intersection, self._peer(other), independent=True)

    def __or__(self, other: StarSet) -> Any:
        """Return the union of the two sets."""
        members, exact = self.members + self._peer(other).members, self.exact and other.exact
        return self._assembled(members, self.shape, exact, object())

    def convex_hull(self, *others: StarSet) -> Any:
        """Return the convex hull of this set and the others, over new variables.

        It is exact up to rounding (Balas, "Disjunctive programming", 1979).
        """
        members = [x for s in (self, *map(self._peer, others)) for x in s.members]
        members = [x for x in members if not x.predicate.is_impossible] or members[:1]
        hull = Enclosure.convex_hull(members) if len(members) > 1 else members[0].renamed()
        return self._assembled([hull], self.shape, True, None)

    # Non-linear functions, each enclosed by one star for each member

    def __mul__(self, other: Operand) -> Any:
        """Return the Hadamard product. That of two sets is enclosed by McCormick's planes."""
        if isinstance(other, StarSet):
            return self._binary(nonlinear.product, other, exact=False)
        return self._binary(lambda x, y: x.mapped(y.forms.centre), other)

    def __truediv__(self, other: Operand) -> Any:
        """Divide coordinate by coordinate. A divisor that may be 0 is refused."""
        if isinstance(other, StarSet):
            return self * other**-1
        return self._binary(lambda x, y: nonlinear.divided(x, y.forms.centre), other)

    def __rtruediv__(self, other: ArrayLike) -> Any:
        return self**-1 * other

    def __pow__(self, exponent: float) -> Self:
        """Raise each coordinate to a power. One that is not whole needs a base of at least 0."""
        power = real_array(exponent, "the exponent")
        if power.ndim:
            raise InputError("the exponent must be one number")
        members = [nonlinear.power(x, float(power)) for x in self.members]
        return self.with_members(members, exact=float(power) in (0, 1))

    __radd__ = __add__
    __rmul__ = __mul__

    def _image(self, function: Fn, p: float = 0.0, q: float = 0.0) -> Self:
        members = [nonlinear.relax(function, [x.settled()], p, q) for x in self.members]
        return self.with_members(members, exact=False)

    def relu(self) -> Self:
        """Enclose max(x, 0), with a triangle for each coordinate that takes both signs."""
        return self.leaky_relu(0.0).within(0.0, np.inf)

    def leaky_relu(self, slope: float = 0.01) -> Self:
        """Enclose max(x, 0) + slope·min(x, 0)."""
        return self._image(Fn.LEAKY_RELU, float(real_array(slope, "the slope")))

    def __abs__(self) -> Self:
        return self.leaky_relu(-1.0).within(0.0, np.inf)

    def clip(self, low: float = -np.inf, high: float = np.inf) -> Self:
        """Enclose min(max(x, low), high)."""
        return self._image(Fn.CLIP, *_limits(low, high)).within(low, high)

    def sigmoid(self) -> Self:
        """Enclose 1/(1 + e⁻ˣ)."""
        return self._image(Fn.SIGMOID).within(0.0, 1.0)

    def tanh(self) -> Self:
        """Enclose tanh(x)."""
        return self._image(Fn.TANH).within(-1.0, 1.0)

    def maximum(self, other: Operand) -> Any:
        """Enclose max(x, y), coordinate by coordinate."""

        def larger(x: Enclosure, y: Enclosure) -> Enclosure:
            return nonlinear.relax(Fn2.MAXIMUM, [x.settled(), y.settled()])

        return self._binary(larger, other, exact=False)

    # Exact images under piecewise-linear functions

    def split_relu(self, slope: float = 0.0, *, max_stars: int = 10_000) -> Any:
        """Return the exact image under a ReLU, with a star for each pattern of signs.

        Args:
            slope: The slope below 0, which makes it a leaky ReLU.
            max_stars: Past this many stars the rest is relaxed, and the union is not `exact`.

        Example:
            >>> import starreach as sr
            >>> sr.Star.from_bounds([-1, -1], [1, 1]).split_relu()
            StarUnion(4 stars of shape (2,), exact)
        """
        return self._split(Fn.LEAKY_RELU, float(real_array(slope, "the slope")), 0.0, max_stars)

    def split_clip(
        self, low: float = -np.inf, high: float = np.inf, *, max_stars: int = 10_000
    ) -> Any:
        """Return the exact image under min(max(x, low), high), as `split_relu` does."""
        return self._split(Fn.CLIP, *_limits(low, high), max_stars)

    def _split(self, function: Fn, p: float, q: float, max_stars: int) -> Any:
        if max_stars < 1:
            raise InputError(f"max_stars must be at least 1, not {max_stars}")
        members: list[Enclosure] = []
        exact, waiting = self.exact, len(self.members)
        for x in self.members:
            waiting -= 1
            state = Piecewise.of(function, [x.explicit()], p, q)
            pieces, linear = state.split(max_stars - len(members) - waiting)
            members += pieces
            exact &= linear
        members = members or [self.members[0].given(Predicate.impossible())]
        return self._assembled(members, self.shape, exact, object())

    # Questions

    def bounds(
        self, *, solver: str = "highs", timeout: float | None = None
    ) -> tuple[Floats, Floats]:
        """Return proved (lower, upper) in the set's shape, or (+inf, −inf) if it is empty.

        With constraints they come from LPs, and those that are not reached in `timeout` seconds
        stay looser. An LP stops as soon as it shows that its member cannot extend a union's box.
        """
        deadline, rows = Deadline(np.inf if timeout is None else timeout), np.arange(self.size)
        lower, upper = np.full(self.size, np.inf), np.full(self.size, -np.inf)
        for x in sorted(self.members, key=lambda x: not x.tight):
            if not x.tight and x.predicate.groups:
                x = x.explicit().tightened(rows, solver, deadline, (lower, upper))
            if not x.predicate.is_impossible:
                lower, upper = np.minimum(lower, x.lower), np.maximum(upper, x.upper)
        return lower.reshape(self.shape), upper.reshape(self.shape)

    def quick_bounds(self) -> tuple[Floats, Floats]:
        """Return proved (lower, upper) from no LP. With constraints, `bounds` may be narrower."""
        members = [x for x in self.members if not x.predicate.is_impossible]
        lower = np.min([np.full(self.size, np.inf), *(x.lower for x in members)], axis=0)
        upper = np.max([np.full(self.size, -np.inf), *(x.upper for x in members)], axis=0)
        return lower.reshape(self.shape), upper.reshape(self.shape)

    def is_empty(self, *, solver: str = "highs") -> bool:
        """Return True only with a proof. A set that misses by 1e-9 of its size may count as not."""
        return all(x.is_empty(solver) for x in self.members)

    def contains(self, x: ArrayLike, *, solver: str = "highs") -> bool:
        """Return False only with a proof that the point x is outside, as in `is_empty`."""
        point = real_array(x, "the point")
        if point.size != self.size:
            raise InputError(f"the point has shape {point.shape}, but the star has {self.shape}")
        return any(member.may_contain(point.ravel(), solver) for member in self.members)

    __contains__ = contains

    def volume(self) -> float:
        """Return the volume, for up to 6 coordinates. It is rounded up, and is 0 for a flat set.

        What several members of a union cover counts once.
        """
        return geometry.volume(self.members)

    def sample(self, count: int, *, seed: int | np.random.Generator | None = None) -> Floats:
        """Return `count` points of the set, stacked on a new first axis. They are not uniform."""
        if count < 0:
            raise InputError(f"cannot draw {count} samples")
        rng = np.random.default_rng(seed)
        members = [x for x in self.members if not x.is_empty()] or self.members[:1]
        shares = rng.multinomial(count, np.full(len(members), 1 / len(members)))
        points = [geometry.sample(x, n, rng) for x, n in zip(members, shares, strict=True) if n]
        return rng.permutation(np.vstack([np.empty((0, self.size)), *points])).reshape(
            count, *self.shape
        )

    def plot(self, dims: tuple[int, int] = (0, 1), *, ax: Any = None, **style: Any) -> Any:
        """Draw the projection on two flattened coordinates, and return the axes.

        `style` goes to matplotlib's `fill`.
        """
        return geometry.plot(self.members, dims, ax, style)

    def to_cvxpy(self) -> tuple[Any, list[Any]]:
        """Return a cvxpy variable for the flattened point, and constraints that keep it inside.

        A union has a boolean variable for each member, so it needs a mixed-integer solver.

        Example:
            >>> import cvxpy as cp
            >>> import starreach as sr
            >>> x, inside = sr.Star.from_bounds([3, 4], [5, 6]).to_cvxpy()
            >>> round(float(cp.Problem(cp.Minimize(cp.norm(x)), inside).solve()), 5)
            5.0
        """
        if len(self.members) == 1:
            return geometry.to_cvxpy(self.members[0])
        return geometry.to_cvxpy(Enclosure.convex_hull(self.members), len(self.members))

    def save(self, path: str | PathLike[str]) -> None:
        """Write an .npz archive with no pickle in it. Variables keep their identities."""
        storage.save(path, self.members, self.shape, self.exact and self._splitting is not None)


def _limits(low: float, high: float) -> tuple[float, float]:
    if not (low <= high and low < np.inf and high > -np.inf):
        raise InputError(f"cannot clip to [{low}, {high}]; the limits must be ordered numbers")
    return float(low), float(high)


def broadcast(a: Array, b: Array, shape: tuple[int, ...] | None = None) -> tuple[Array, Array]:
    """Broadcast two arrays to each other, or to a shape."""
    try:
        common = np.broadcast_shapes(a.shape, b.shape) if shape is None else shape
        return np.broadcast_to(a, common), np.broadcast_to(b, common)
    except ValueError:
        target = "each other" if shape is None else shape
        raise InputError(f"the shapes {a.shape} and {b.shape} do not fit {target}") from None


def rows_of(
    matrix: ArrayLike, vector: ArrayLike, columns: int, matrix_name: str, vector_name: str
) -> tuple[Floats, Floats]:
    """Check a matrix with this many columns, and a vector with a number for each of its rows."""
    rows, values = real_array(matrix, matrix_name), real_array(vector, vector_name).ravel()
    rows = rows.reshape(1, -1) if rows.ndim < 2 else rows
    if rows.ndim != 2 or rows.shape[1] != columns:
        raise InputError(f"{matrix_name} has shape {rows.shape}, but needs {columns} columns")
    if values.size not in (1, len(rows)):
        raise InputError(f"{vector_name} has {values.size} entries, but needs {len(rows)}")
    return rows, values if values.size == len(rows) else values.repeat(len(rows))
