"""The star set, and finite unions of stars. Each makes the other, so they share a module."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from os import PathLike
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Floats, Ints
from starreach.base.clock import Deadline
from starreach.base.errors import InputError
from starreach.relaxations.functions import Fn, Fn2
from starreach.sets import geometry, intervals, nonlinear, storage
from starreach.sets.arguments import broadcast, numbers, rows_of
from starreach.sets.enclosure import Enclosure
from starreach.sets.forms import Forms
from starreach.sets.predicate import Predicate
from starreach.sets.splitting import split

Operand: TypeAlias = "Star | ArrayLike"


class Star:
    """The set {c + Vα : Cα ≤ d}, cut by an interval for each coordinate (Tran et al., FM 2019).

    `Star(c, V, C, d)` takes V with one column for each variable; Cα ≤ d must bound α. Without C and
    d, α ranges over [−1, 1]ᵐ. A star has the shape of c, and never changes. Every operation returns
    a star that holds every exact result, whatever the rounding.

    Stars made from one star share its variables, so `+`, `-` and `*` know what is correlated:

    >>> x = Star.from_bounds([1.0, -1.0], [2.0, 1.0])
    >>> (x - x).bounds()
    (array([0., 0.]), array([0., 0.]))
    >>> x.minkowski_sum(-x).bounds()
    (array([-1., -2.]), array([1., 2.]))
    >>> np.round((x.relu() - x).bounds(), 9) + 0
    array([[0., 0.],
           [0., 1.]])
    """

    __array_ufunc__ = None  # so that `array + star` and `matrix @ star` come here

    #: For engines: the flat forms, predicate and interval.
    parts: Enclosure
    shape: tuple[int, ...]

    def __init__(
        self, c: ArrayLike, V: ArrayLike, C: ArrayLike | None = None, d: ArrayLike | None = None
    ) -> None:
        centre, basis = numbers(c, "c"), numbers(V, "V")
        if basis.shape[:-1] not in (centre.shape, (centre.size,)) or not basis.ndim:
            raise InputError(
                f"V has shape {basis.shape}, but c has {centre.shape}; "
                "give V one row for each coordinate and one column for each variable"
            )
        m = basis.shape[-1]
        if C is None and d is None:
            alpha = Enclosure.box(-np.ones(m), np.ones(m))
        elif C is None or d is None:
            raise InputError("give both C and d, or neither")
        else:
            alpha = Enclosure.polytope(*rows_of(C, d, m, "C", "d"))
        self.parts = alpha.mapped(basis.reshape(centre.size, m)) + Enclosure.point(centre.ravel())
        self.shape = centre.shape

    @classmethod
    def from_parts(cls, parts: Enclosure, shape: Sequence[int] | None = None) -> Star:
        """For engines: a star around `parts`, flat unless a shape is given."""
        star = cls.__new__(cls)
        star.parts, star.shape = parts, (len(parts),) if shape is None else tuple(shape)
        return star

    @classmethod
    def from_bounds(cls, lower: ArrayLike, upper: ArrayLike) -> Star:
        """The box lower ≤ x ≤ upper, of any shape. A side of width 0 costs no variable."""
        low, high = broadcast(numbers(lower, "lower"), numbers(upper, "upper"))
        if (low > high).any():
            raise InputError("a lower bound is above its upper bound")
        return cls.from_parts(Enclosure.box(low.flatten(), high.flatten()), low.shape)

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return len(self.parts)

    def __repr__(self) -> str:
        variables, constraints = len(self.parts.forms.variables), len(self.parts.predicate)
        return f"Star(shape={self.shape}, {variables=}, {constraints=})"

    def _like(self, parts: Enclosure) -> Star:
        return Star.from_parts(parts, self.shape)

    def _move(self, function: Callable[[Ints], Any]) -> Star:
        index = np.asarray(function(np.arange(self.size).reshape(self.shape)))
        return Star.from_parts(self.parts.take(index.ravel()), index.shape)

    def __getitem__(self, index: Any) -> Star:
        """The projection on some coordinates, indexed as in numpy."""
        return self._move(lambda positions: positions[index])

    def reshape(self, *shape: Any) -> Star:
        """The same set in another shape, as in numpy."""
        return self._move(lambda positions: positions.reshape(*shape))

    @staticmethod
    def concatenate(stars: Sequence[Star], axis: int = 0) -> Star:
        """The stars joined along an axis. Shared variables stay shared."""
        tops = np.cumsum([0, *(star.size for star in stars)])
        blocks = [t + np.arange(s.size).reshape(s.shape) for t, s in zip(tops, stars, strict=False)]
        try:
            index = np.concatenate([np.atleast_1d(block) for block in blocks], axis)
        except ValueError as error:
            raise InputError(f"the stars cannot be joined: {error}") from None
        joined = Enclosure.stack([star.parts for star in stars])
        return Star.from_parts(joined.take(index.ravel()), index.shape)

    def _paired(self, other: Operand) -> tuple[Star, Star]:
        """Both operands as stars of one shape."""
        if not isinstance(other, Star):
            other = Star.from_bounds(*[numbers(other, "the operand")] * 2)
        left, right = (np.arange(star.size).reshape(star.shape) for star in (self, other))
        left, right = broadcast(left, right)
        return self._move(lambda _: left), other._move(lambda _: right)

    def affine_map(self, weight: ArrayLike, bias: ArrayLike = 0.0) -> Star:
        """{weight @ x + bias}, with x flattened. `weight @ star` is the same with no bias."""
        matrix, offset = rows_of(weight, bias, self.size, "the weight", "the bias")
        return Star.from_parts(self.parts.mapped(matrix) + Enclosure.point(offset))

    def __rmatmul__(self, weight: ArrayLike) -> Star:
        return self.affine_map(weight)

    def __neg__(self) -> Star:
        return self._like(-self.parts)

    def __add__(self, other: Operand) -> Star:
        """{x(α) + y(α)}: a variable that both stars have takes the same value in both."""
        x, y = self._paired(other)
        return x._like(x.parts + y.parts)

    def __sub__(self, other: Operand) -> Star:
        x, y = self._paired(other)
        return x + -y

    def __rsub__(self, other: ArrayLike) -> Star:
        return -self + other

    def __mul__(self, other: Operand) -> Star:
        """The Hadamard product. Of two stars, it is enclosed by McCormick's planes on LP ranges."""
        x, y = self._paired(other)
        if isinstance(other, Star):
            return x._relax(Fn2.PRODUCT, y)
        return x._like(x.parts.mapped(y.parts.forms.centre))

    __radd__ = __add__
    __rmul__ = __mul__

    def minkowski_sum(self, other: Star) -> Star:
        """{x + y : x ∈ self, y ∈ other}, with x and y independent even if they share variables."""
        return self + other._like(other.parts.renamed())

    def intersect(self, normal: ArrayLike, limit: ArrayLike) -> Star:
        """The part where normal @ x ≤ limit, with x flattened: one half-space, or one a row."""
        matrix, limits = rows_of(normal, limit, self.size, "the normal", "the limit")
        excess = self.parts.forms.mapped(matrix) - Forms.constant(limits)
        least = intervals.mapped(matrix, self.parts.lower, self.parts.upper)[0]
        cut = Predicate.impossible() if (least > limits).any() else Predicate.nonpositive(excess)
        return self._like(self.parts.explicit().given(cut))

    def within(self, lower: ArrayLike, upper: ArrayLike) -> Star:
        """The part inside a box, whose sides may be infinite."""
        sides = numbers(lower, "lower", infinite=True), numbers(upper, "upper", infinite=True)
        low, high = broadcast(*sides, shape=self.shape)
        return self._like(self.parts.within(low.ravel(), high.ravel()))

    def _relax(self, function: Fn | Fn2, *others: Star, p: float = 0.0, q: float = 0.0) -> Star:
        operands = [star.parts.settled() for star in (self, *others)]
        return self._like(nonlinear.relax(function, operands, p, q))

    def relu(self) -> Star:
        """One star around max(x, 0): a triangle for each coordinate that takes both signs."""
        return self.leaky_relu(0.0).within(0.0, np.inf)

    def leaky_relu(self, slope: float = 0.01) -> Star:
        """One star around the image under max(x, 0) + slope·min(x, 0)."""
        return self._relax(Fn.LEAKY_RELU, p=float(numbers(slope, "the slope")))

    def clip(self, low: float = -np.inf, high: float = np.inf) -> Star:
        """One star around the image under min(max(x, low), high)."""
        return self._relax(Fn.CLIP, **_limits(low, high)).within(low, high)

    def sigmoid(self) -> Star:
        """One star around the image under 1/(1 + e⁻ˣ)."""
        return self._relax(Fn.SIGMOID).within(0.0, 1.0)

    def tanh(self) -> Star:
        """One star around the image under tanh."""
        return self._relax(Fn.TANH).within(-1.0, 1.0)

    def maximum(self, other: Operand) -> Star:
        """One star around max(x, y), coordinate by coordinate."""
        x, y = self._paired(other)
        return x._relax(Fn2.MAXIMUM, y)

    def split_relu(self, slope: float = 0.0, *, max_stars: int = 10_000) -> StarUnion:
        """The exact image under a ReLU, leaky if it has a slope: a star for each sign pattern.

        Past `max_stars` the rest is relaxed, and the union says that it is not exact.

        >>> Star.from_bounds([-1, -1], [1, 1]).split_relu()
        StarUnion(4 stars of shape (2,), exact)
        """
        return self._split(Fn.LEAKY_RELU, max_stars, float(numbers(slope, "the slope")))

    def split_clip(
        self, low: float = -np.inf, high: float = np.inf, *, max_stars: int = 10_000
    ) -> StarUnion:
        """The exact image under min(max(x, low), high), as in `split_relu`."""
        return self._split(Fn.CLIP, max_stars, **_limits(low, high))

    def _split(self, function: Fn, max_stars: int, p: float, q: float = 0.0) -> StarUnion:
        pieces, exact = split(function, [self.parts.explicit()], p, q, max_stars)
        return StarUnion([self._like(piece) for piece in pieces or [self.parts]], exact=exact)

    def bounds(
        self, *, solver: str = "highs", timeout: float | None = None
    ) -> tuple[Floats, Floats]:
        """Proved (lower, upper) in the star's shape; (+inf, −inf) if it is empty.

        With constraints they come from LPs. Those not reached in `timeout` seconds stay looser.
        """
        parts = self.parts.settled(solver, Deadline(np.inf if timeout is None else timeout))
        if parts.predicate.is_impossible:
            return np.full(self.shape, np.inf), np.full(self.shape, -np.inf)
        return parts.lower.reshape(self.shape).copy(), parts.upper.reshape(self.shape).copy()

    def is_empty(self, *, solver: str = "highs") -> bool:
        """True only with a proof. A star that misses by under 1e-9 of its size may count as not."""
        return self.parts.is_empty(solver)

    def contains(self, x: ArrayLike, *, solver: str = "highs") -> bool:
        """False only with a proof that x is outside, as in `is_empty`."""
        point = numbers(x, "the point")
        if point.size != self.size:
            raise InputError(f"the point has shape {point.shape}, but the star has {self.shape}")
        return not self.parts.within(point.ravel(), point.ravel()).is_empty(solver)

    __contains__ = contains

    def sample(self, count: int, *, seed: int | np.random.Generator | None = None) -> Floats:
        """`count` points of the star, stacked on a new first axis. They are not uniform."""
        points = geometry.sample(self.parts, count, np.random.default_rng(seed))
        return points.reshape(count, *self.shape)

    def polygon(self, dims: tuple[int, int] = (0, 1)) -> Floats:
        """The corners, anticlockwise, of the projection on two flattened coordinates."""
        return geometry.polygon(self.parts, dims)

    def plot(self, dims: tuple[int, int] = (0, 1), *, ax: Any = None, **style: Any) -> Any:
        """Draw `polygon(dims)` with matplotlib's `fill`, which takes `style`. Returns the axes."""
        return geometry.plot([self.parts], dims, ax, style)

    def to_cvxpy(self) -> tuple[Any, list[Any]]:
        """A cvxpy variable for the flattened point, and the constraints that keep it in the star.

        >>> import cvxpy as cp
        >>> x, inside = Star.from_bounds([3, 4], [5, 6]).to_cvxpy()
        >>> round(float(cp.Problem(cp.Minimize(cp.norm(x)), inside).solve()), 5)
        5.0
        """
        return geometry.to_cvxpy(self.parts)

    def save(self, path: str | PathLike[str]) -> None:
        """Write an .npz archive with no pickle in it. Variables keep their identities."""
        storage.save(path, [self.parts], self.shape, exact=False)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Star:
        """Read a file that `save` wrote."""
        members, shape, _ = storage.load(path)
        if len(members) != 1:
            raise InputError(f"{path} holds {len(members)} stars; read it with StarUnion.load")
        return cls.from_parts(members[0], shape)


class StarUnion:
    """Stars of one shape. It answers the same questions as a `Star`, and iterates over its members.

    `exact` says that the union is the set that was asked for, up to rounding. Otherwise it is an
    over-approximation.

    >>> union = Star.from_bounds([-1.0], [2.0]).split_relu(slope=-1.0)
    >>> len(union), union.exact, np.round(union.bounds(), 9).ravel() + 0
    (2, True, array([0., 2.]))
    """

    def __init__(self, stars: Iterable[Star], *, exact: bool = False) -> None:
        self.stars = tuple(stars)
        self.exact = exact
        if len({star.shape for star in self.stars}) != 1:
            raise InputError("a union needs one or more stars, all of one shape")
        self.shape = self.stars[0].shape

    def __len__(self) -> int:
        return len(self.stars)

    def __iter__(self) -> Iterator[Star]:
        return iter(self.stars)

    def __repr__(self) -> str:
        label = "exact" if self.exact else "an over-approximation"
        return f"StarUnion({len(self)} star{'s' * (len(self) > 1)} of shape {self.shape}, {label})"

    def _each(self, stars: Iterable[Star]) -> StarUnion:
        return StarUnion(stars, exact=self.exact)

    def affine_map(self, weight: ArrayLike, bias: ArrayLike = 0.0) -> StarUnion:
        """Every member's `Star.affine_map`."""
        explicit = (Star.from_parts(star.parts.explicit()) for star in self)
        return self._each(star.affine_map(weight, bias) for star in explicit)

    def intersect(self, normal: ArrayLike, limit: ArrayLike) -> StarUnion:
        """Every member's `Star.intersect`."""
        return self._each(star.intersect(normal, limit) for star in self)

    def within(self, lower: ArrayLike, upper: ArrayLike) -> StarUnion:
        """Every member's `Star.within`."""
        return self._each(star.within(lower, upper) for star in self)

    def reshape(self, *shape: Any) -> StarUnion:
        """Every member's `Star.reshape`."""
        return self._each(star.reshape(*shape) for star in self)

    def split_relu(self, slope: float = 0.0, *, max_stars: int = 10_000) -> StarUnion:
        """Every member's `Star.split_relu`, in one union."""
        stars: list[Star] = []
        exact = self.exact
        for k, star in enumerate(self):
            room = max(max_stars - len(stars) - (len(self) - k - 1), min(max_stars, 1))
            pieces = star.split_relu(slope, max_stars=room)
            stars += pieces
            exact &= pieces.exact
        return StarUnion(stars, exact=exact)

    def bounds(
        self, *, solver: str = "highs", timeout: float | None = None
    ) -> tuple[Floats, Floats]:
        """The box around all the members. One that cannot extend it costs no LP."""
        deadline = Deadline(np.inf if timeout is None else timeout)
        lower, upper = (np.full(self.stars[0].size, side) for side in (np.inf, -np.inf))
        for parts in sorted((star.parts for star in self), key=lambda parts: not parts.tight):
            rows = np.flatnonzero((parts.lower < lower) | (parts.upper > upper))
            if len(rows) and not parts.tight and parts.predicate.groups:
                parts = parts.explicit().tightened(rows, solver, deadline)
            if not parts.predicate.is_impossible:
                lower, upper = np.minimum(lower, parts.lower), np.maximum(upper, parts.upper)
        return lower.reshape(self.shape), upper.reshape(self.shape)

    def is_empty(self, *, solver: str = "highs") -> bool:
        """True only with a proof that every member is empty."""
        return all(star.is_empty(solver=solver) for star in self)

    def contains(self, x: ArrayLike, *, solver: str = "highs") -> bool:
        """False only with a proof that x is outside every member."""
        return any(star.contains(x, solver=solver) for star in self)

    __contains__ = contains

    def sample(self, count: int, *, seed: int | np.random.Generator | None = None) -> Floats:
        """`count` points, each from a random member."""
        rng = np.random.default_rng(seed)
        members = [star for star in self if not star.is_empty()]
        if not members or count <= 0:
            return self.stars[0].sample(count)
        shares = rng.multinomial(count, np.full(len(members), 1 / len(members)))
        points = [star.sample(n, seed=rng) for star, n in zip(members, shares, strict=True) if n]
        return rng.permutation(np.concatenate(points))

    def plot(self, dims: tuple[int, int] = (0, 1), *, ax: Any = None, **style: Any) -> Any:
        """Draw every member in one colour. Returns the axes."""
        return geometry.plot([star.parts for star in self], dims, ax, style)

    def save(self, path: str | PathLike[str]) -> None:
        """Write every member to one archive, as `Star.save` does."""
        storage.save(path, [star.parts for star in self], self.shape, self.exact)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> StarUnion:
        """Read a file that `save` wrote."""
        members, shape, exact = storage.load(path)
        return cls((Star.from_parts(parts, shape) for parts in members), exact=exact)


def _limits(low: float, high: float) -> dict[str, Any]:
    if not (low <= high and low < np.inf and high > -np.inf):
        raise InputError(f"cannot clip to [{low}, {high}]; the limits must be ordered numbers")
    return {"p": float(low), "q": float(high)}
