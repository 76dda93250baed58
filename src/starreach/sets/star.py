"""The star set, and finite unions of stars.

These are the public classes. The operations that they share are in `sets.algebra`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from os import PathLike
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Floats
from starreach.base.errors import InputError
from starreach.base.reading import real_array
from starreach.sets import geometry, storage
from starreach.sets.algebra import StarSet, broadcast, rows_of
from starreach.sets.enclosure import Enclosure
from starreach.solvers.matrices import dense


def _assembled(
    members: Sequence[Enclosure], shape: tuple[int, ...], exact: bool, splitting: object
) -> Star | StarUnion:
    made = object.__new__(Star) if splitting is None else object.__new__(StarUnion)
    made.members, made.shape = tuple(members), shape
    if splitting is not None:
        made.exact, made._splitting = exact, splitting
    return made


class Star(StarSet):
    """The set {c + Vα : Cα ≤ d}, cut by an interval for each coordinate.

    See Tran et al., "Star-based reachability analysis of deep neural networks", FM 2019. A star
    never changes. Every operation returns a set that holds every exact result, whatever the
    rounding.

    Args:
        c: The centre, which gives the star its shape.
        V: The generators, with one column for each variable: [c.size, m] or [*c.shape, m].
        C: The constraints' matrix, [rows, m]. Cα ≤ d must bound α.
        d: Their limits, [rows]. Without C and d, α ranges over [−1, 1]ᵐ.

    Example:
        Stars made from one star share its variables, so `+`, `-` and `*` know what is correlated.

        >>> x = Star.from_bounds([1.0, -1.0], [2.0, 1.0])
        >>> (x - x).bounds()
        (array([0., 0.]), array([0., 0.]))
        >>> x.minkowski_sum(-x).bounds()
        (array([-1., -2.]), array([1., 2.]))
        >>> np.round((x.relu() - x).bounds(), 9) + 0
        array([[0., 0.],
               [0., 1.]])
    """

    _assembled = staticmethod(_assembled)
    #: The arguments of the constructor, which `c`, `V`, `C` and `d` give back as they were.
    _given: tuple[Floats, Floats, Floats, Floats] | None = None

    def __init__(
        self, c: ArrayLike, V: ArrayLike, C: ArrayLike | None = None, d: ArrayLike | None = None
    ) -> None:
        centre, basis = real_array(c, "c"), real_array(V, "V")
        if basis.shape[:-1] not in (centre.shape, (centre.size,)) or not basis.ndim:
            raise InputError(
                f"V has shape {basis.shape}, but c has {centre.shape}; "
                "give V one row for each coordinate and one column for each variable"
            )
        m = basis.shape[-1]
        if C is None and d is None:
            alpha, rows = Enclosure.box(-np.ones(m), np.ones(m)), (np.empty((0, m)), np.empty(0))
        elif C is None or d is None:
            raise InputError("give both C and d, or neither")
        else:
            alpha = Enclosure.polytope(*(rows := rows_of(C, d, m, "C", "d")))
        self.members = (alpha.mapped(basis.reshape(centre.size, m), centre.ravel()),)
        self.shape, self._given = centre.shape, (centre, basis, *rows)

    @classmethod
    def from_parts(cls, parts: Enclosure, shape: Sequence[int] | None = None) -> Star:
        """For the engines: wrap an enclosure in a star, which is flat unless a shape is given."""
        star = cls.__new__(cls)
        star.members, star.shape = (parts,), (len(parts),) if shape is None else tuple(shape)
        return star

    @classmethod
    def from_bounds(cls, lower: ArrayLike, upper: ArrayLike) -> Star:
        """Return the box lower ≤ x ≤ upper, of any shape. A side of width 0 costs no variable."""
        low, high = broadcast(real_array(lower, "lower"), real_array(upper, "upper"))
        if (low > high).any():
            raise InputError("a lower bound is above its upper bound")
        return cls.from_parts(Enclosure.box(low.flatten(), high.flatten()), low.shape)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Star:
        """Read a file that `save` wrote."""
        members, shape, _ = storage.load(path)
        if len(members) != 1:
            raise InputError(f"{path} holds {len(members)} stars; read it with StarUnion.load")
        return cls.from_parts(members[0], shape)

    @property
    def parts(self) -> Enclosure:
        """For the engines: the flat forms, predicate and interval."""
        return self.members[0]

    @cached_property
    def _standard_form(self) -> tuple[Floats, Floats, Floats, Floats]:
        """Return c, V, C and d, but for the rows that keep a derived star's α in [−1, 1]."""
        if self._given is not None:
            return self._given
        parts = geometry.without_error(self.parts, "write out", 0.0)
        variables, matrix, limit = parts.predicate.over(parts.forms.variables)
        basis = np.zeros((self.size, len(variables)))
        basis[:, : len(parts.forms.variables)] = dense(parts.forms.generators)
        basis = basis.reshape(*self.shape, len(variables))
        return parts.forms.centre.reshape(self.shape), basis, dense(matrix), limit

    @property
    def _is_in_cube(self) -> bool:
        """Whether the limits of α are those of [−1, 1]ᵐ, and not part of the user's C and d."""
        return self._given is None or not len(self._given[3])

    @property
    def c(self) -> Floats:
        """The centre, in the star's shape. `Star(s.c, s.V, s.C, s.d)` holds s."""
        return self._standard_form[0].copy()

    @property
    def V(self) -> Floats:
        """The generators, [*shape, m].

        A star that was computed has its variables scaled to [−1, 1]. It also has one tiny column
        for each coordinate with a rounding error, so that the four arrays lose nothing of the set.
        """
        return self._standard_form[1].copy()

    @property
    def C(self) -> Floats:
        """The matrix of the constraints Cα ≤ d, [rows, m]. Any rows for −1 ≤ α ≤ 1 come last."""
        matrix = self._standard_form[2]
        cube = np.eye(matrix.shape[1] * self._is_in_cube, matrix.shape[1])
        return np.vstack([matrix, cube, 0.0 - cube])

    @property
    def d(self) -> Floats:
        """The limits of the constraints Cα ≤ d, [rows]."""
        _, basis, _, limit = self._standard_form
        return np.concatenate([limit, np.ones(2 * basis.shape[-1] * self._is_in_cube)])

    def __repr__(self) -> str:
        variables, constraints = len(self.parts.forms.variables), len(self.parts.predicate)
        return f"Star(shape={self.shape}, {variables=}, {constraints=})"

    def __getitem__(self, index: Any) -> Star:
        """Return the projection on some coordinates, which are indexed as in numpy."""
        return self.project(index)

    def vertices(self) -> Floats:
        """Return the vertices, [count, size], for up to 6 coordinates.

        They are rounded outward, so that their hull holds the star. In two dimensions they run
        anticlockwise. Past 2,000 vertices, those of a slightly larger polytope are given.
        """
        return geometry.polytope(self.parts).vertices

    def polygon(self, dims: tuple[int, int] = (0, 1)) -> Floats:
        """Return the corners, anticlockwise, of the projection on two flattened coordinates."""
        return geometry.polygon(self.parts, dims)


class StarUnion(StarSet):
    """A union of stars of one shape. It has every operation of a `Star`, and is a sequence of them.

    `union[0]` is the first member, so coordinates are chosen with `project`. What describes one
    star, such as `c` or `vertices()`, is a list with an entry for each member.

    Args:
        stars: The members.
        exact: Whether the union is the set that was asked for, up to rounding. Otherwise it is an
            over-approximation.

    Example:
        >>> union = Star.from_bounds([-1.0], [2.0]).split_relu(slope=-1.0)
        >>> len(union), union.exact, np.round(union.bounds(), 9).ravel() + 0
        (2, True, array([0., 2.]))
    """

    _assembled = staticmethod(_assembled)

    def __init__(self, stars: Iterable[StarSet], *, exact: bool = False) -> None:
        sets = list(stars)
        if not all(isinstance(s, StarSet) for s in sets) or len({s.shape for s in sets}) != 1:
            raise InputError("a union needs one or more stars, all of one shape")
        self.members, self.shape = tuple(x for s in sets for x in s.members), sets[0].shape
        self.exact, self._splitting = exact, object()
        if all(isinstance(s, Star) for s in sets):
            vars(self)["stars"] = tuple(sets)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> StarUnion:
        """Read a file that `save` wrote."""
        members, shape, exact = storage.load(path)
        return cls((Star.from_parts(parts, shape) for parts in members), exact=exact)

    @cached_property
    def stars(self) -> tuple[Star, ...]:
        """The members."""
        return tuple(Star.from_parts(parts, self.shape) for parts in self.members)

    def __len__(self) -> int:
        return len(self.members)

    def __iter__(self) -> Iterator[Star]:
        return iter(self.stars)

    @overload
    def __getitem__(self, index: int) -> Star: ...
    @overload
    def __getitem__(self, index: slice) -> StarUnion: ...
    def __getitem__(self, index: int | slice) -> Star | StarUnion:
        """Return one member, or the union of some."""
        if isinstance(index, slice):
            return StarUnion(self.stars[index], exact=self.exact)
        if not isinstance(index, int | np.integer):
            raise InputError("an index chooses a union's members; use `project` for coordinates")
        return self.stars[index]

    def __repr__(self) -> str:
        label = "exact" if self.exact else "an over-approximation"
        return f"StarUnion({len(self)} star{'s' * (len(self) > 1)} of shape {self.shape}, {label})"

    c = property(lambda self: [star.c for star in self], doc="Each member's `Star.c`.")
    V = property(lambda self: [star.V for star in self], doc="Each member's `Star.V`.")
    C = property(lambda self: [star.C for star in self], doc="Each member's `Star.C`.")
    d = property(lambda self: [star.d for star in self], doc="Each member's `Star.d`.")

    def vertices(self) -> list[Floats]:
        """Return each member's `Star.vertices`."""
        return [star.vertices() for star in self]

    def polygon(self, dims: tuple[int, int] = (0, 1)) -> list[Floats]:
        """Return each member's `Star.polygon`."""
        return [star.polygon(dims) for star in self]
