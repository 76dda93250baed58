"""A finite union of stars."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Floats
from starreach.base.clock import Deadline
from starreach.base.errors import InputError
from starreach.sets import geometry, storage
from starreach.sets.star import Star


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
        explicit = (Star.from_parts(star.parts.explicit()) for star in self)
        return self._each(star.affine_map(weight, bias) for star in explicit)

    def intersect(self, normal: ArrayLike, limit: ArrayLike) -> StarUnion:
        return self._each(star.intersect(normal, limit) for star in self)

    def within(self, lower: ArrayLike, upper: ArrayLike) -> StarUnion:
        return self._each(star.within(lower, upper) for star in self)

    def reshape(self, *shape: Any) -> StarUnion:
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
        return all(star.is_empty(solver=solver) for star in self)

    def contains(self, x: ArrayLike, *, solver: str = "highs") -> bool:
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
        storage.save(path, [star.parts for star in self], self.shape, self.exact)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> StarUnion:
        members, shape, exact = storage.load(path)
        return cls((Star.from_parts(parts, shape) for parts in members), exact=exact)
