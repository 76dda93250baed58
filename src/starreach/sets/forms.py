"""Affine forms in predicate variables, with their rounding error: the c + Vα of a star.

Variables are matched by identity and never by position. A variable is 20 bytes: the random 128-bit
identity of the block that it was made in, then its index there. So stars from different processes
and files share only what they have really inherited.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from starreach.base.arrays import Floats, Ints
from starreach.base.rounding import UNIT, gamma
from starreach.sets import intervals
from starreach.solvers import matrices
from starreach.solvers.matrices import Matrix

Variables: TypeAlias = NDArray[np.bytes_]
IDENTITY = np.dtype("S20")
NO_VARIABLES: Variables = np.empty(0, IDENTITY)
_LAYOUT = np.dtype([("block", "S16"), ("index", ">u4")])


def fresh(count: int) -> Variables:
    """Return a new block of variables."""
    block = np.empty(count, _LAYOUT)
    block["block"], block["index"] = os.urandom(16), np.arange(count)
    return block.view(IDENTITY)


def renamed(variables: Variables, key: bytes) -> Variables:
    """Return other variables, one for each of these. The same 20 random bytes give the same."""
    old, mask = int.from_bytes(variables.tobytes()), int.from_bytes(key * len(variables))
    return np.frombuffer((old ^ mask).to_bytes(variables.nbytes), IDENTITY)


def positions(wanted: Variables, among: Variables) -> Ints:
    """Return where each wanted variable stands among the others, or −1 if it is not there."""
    if among[: len(wanted)].tobytes() == wanted.tobytes():
        return np.arange(len(wanted))
    if not len(among):
        return np.full(len(wanted), -1)
    order = np.argsort(among, kind="stable")
    found = order[np.minimum(np.searchsorted(among, wanted, sorter=order), len(among) - 1)]
    return np.where(among[found] == wanted, found, -1)


def merge(lists: Sequence[Variables]) -> tuple[Variables, list[Ints]]:
    """Return all the variables in order of appearance, and the positions there of each list."""
    merged, places = NO_VARIABLES, []
    for variables in lists:
        if variables[: len(merged)].tobytes() == merged.tobytes():
            merged, place = variables, np.arange(len(variables))
        else:
            place = positions(variables, merged)
            new = place < 0
            place[new] = len(merged) + np.arange(np.count_nonzero(new))
            merged = np.concatenate([merged, variables[new]])
        places.append(place)
    return merged, places


def _spread(generators: Matrix) -> Floats:
    return matrices.row_sizes(generators) * (1 + gamma(generators.shape[1]))


class Forms:
    """The vector centre + generators @ α + e, where α ∈ [−1, 1]ᵐ and |e| ≤ error.

    Column j of `generators` belongs to `variables[j]`. The matrix is a numpy array, or a CSR array
    where it is large and mostly zero, as a box's diagonal is. `error` has no identity, so it never
    cancels; it is infinite in a row about which nothing is known. Every operation returns forms
    that hold the exact result for the same α, and none changes its operands.
    """

    __slots__ = ("_size", "_spread", "centre", "error", "generators", "variables")

    def __init__(
        self,
        centre: Floats,
        variables: Variables,
        generators: Matrix,
        error: Floats,
        spread: Floats | None = None,
    ) -> None:
        self.centre, self.variables, self.generators = centre, variables, generators
        self.error, self._spread = error, spread
        self._size: Floats | None = None

    @classmethod
    def constant(cls, centre: Floats, error: Floats | None = None) -> Forms:
        """Return centre ± error, with no variables."""
        zeros = np.zeros(len(centre))
        empty = np.empty((len(centre), 0))
        return cls(centre, NO_VARIABLES, empty, zeros if error is None else error, zeros)

    @classmethod
    def box(cls, lower: Floats, upper: Floats) -> Forms:
        """Return a box, with a fresh variable for each side that is bounded and not a point."""
        forms = cls.constant(*intervals.midpoint_radius(lower, upper))
        return forms.named(np.flatnonzero((forms.error > 0) & np.isfinite(forms.error)))

    @classmethod
    def stack(cls, parts: Sequence[Forms]) -> Forms:
        """Return the rows of all the parts, over all their variables."""
        if len(parts) == 1:
            return parts[0]
        variables, places = merge([part.variables for part in parts])
        tops = np.cumsum([0, *map(len, parts)])
        blocks = list(zip(tops[:-1], places, (part.generators for part in parts), strict=True))
        return cls(
            np.concatenate([part.centre for part in parts]),
            variables,
            matrices.assemble((int(tops[-1]), len(variables)), blocks),
            np.concatenate([part.error for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.centre)

    @property
    def spread(self) -> Floats:
        """An upper bound on Σⱼ |generators[i, j]|."""
        if self._spread is None:
            with np.errstate(all="ignore"):
                self._spread = _spread(self.generators)
        return self._spread

    @property
    def size(self) -> Floats:
        """The scale of each row: |centre| + spread, to within one rounding."""
        if self._size is None:
            self._size = np.abs(self.centre) + self.spread
        return self._size

    @np.errstate(all="ignore")
    def bounds(self) -> tuple[Floats, Floats]:
        """Return each row's bounds over the whole cube of α."""
        return intervals.around(self.centre, self.spread + self.error)

    def checked(self) -> Forms:
        """Return the same forms, with each row that overflowed made 0 ± inf."""
        good = np.isfinite(self.centre) & np.isfinite(self.spread) & np.isfinite(self.error)
        if good.all():
            return self
        rows = np.flatnonzero(good)
        back = matrices.diagonal(np.ones(len(rows)), rows, len(self))  # exact: it only moves rows
        generators = matrices.packed(back @ self.generators[rows])
        centre, error = np.where(good, self.centre, 0.0), np.where(good, self.error, np.inf)
        return Forms(centre, self.variables, generators, error)

    @np.errstate(all="ignore")
    def widened(self, error: Floats) -> Forms:
        """Return the forms with this much more error in each row."""
        total = (self.error + error) * (1 + 4 * UNIT)
        return Forms(self.centre, self.variables, self.generators, total, self._spread)

    def named(self, rows: Ints) -> Forms:
        """Return the same set, with the error of these rows as fresh variables that can cancel."""
        if not len(rows):
            return self
        m, k = len(self.variables), len(rows)
        new = matrices.diagonal(self.error[rows], rows, len(self))
        blocks = [(0, np.arange(m), self.generators), (0, m + np.arange(k), new)]
        error = self.error.copy()
        error[rows] = 0.0
        variables = np.concatenate([self.variables, fresh(k)])
        return Forms(self.centre, variables, matrices.assemble((len(self), m + k), blocks), error)

    def reduced(self, limit: int) -> Forms:
        """Reduce the order to at most `limit` variables. The smallest generators become error."""
        if len(self.variables) <= limit:
            return self
        order = np.argsort(-matrices.row_sizes(self.generators.T), kind="stable")
        kept, lost = (
            Forms(self.centre, self.variables[columns], self.generators[:, columns], self.error)
            for columns in (np.sort(order[:limit]), order[limit:])
        )
        return kept.widened(lost.spread)

    def take(self, rows: Ints) -> Forms:
        """Return these rows, without the variables that none of them has."""
        generators, variables = self.generators[rows], self.variables
        if isinstance(generators, np.ndarray):
            used = np.flatnonzero(generators.any(axis=0))
        else:
            used = np.unique(generators.indices)
        if len(used) < len(variables):
            generators, variables = generators[:, used], variables[used]
        return Forms(self.centre[rows], variables, matrices.packed(generators), self.error[rows])

    def renamed(self, key: bytes) -> Forms:
        """Return the same forms over the variables that `renamed` gives for this key."""
        variables = renamed(self.variables, key)
        return Forms(self.centre, variables, self.generators, self.error, self._spread)

    def __neg__(self) -> Forms:
        return Forms(-self.centre, self.variables, -self.generators, self.error, self._spread)

    @np.errstate(all="ignore")
    def plus(self, other: Forms, *, disjoint: bool = False) -> Forms:
        """Return the sum. `disjoint` promises that the two share no variable, which saves time."""
        left, right, spread = self.generators, other.generators, None
        if not len(other.variables):
            variables, generators, spread = self.variables, left, self._spread
        elif self.variables.tobytes() == other.variables.tobytes():
            variables, generators = self.variables, matrices.packed(left + right)
        elif disjoint:
            variables = np.concatenate((self.variables, other.variables))
            generators = matrices.side_by_side(left, right)
            spread = (self.spread + other.spread) * (1 + 4 * UNIT)
        else:
            variables, places = merge([self.variables, other.variables])
            blocks = [(0, places[0], left), (0, places[1], right)]
            generators = matrices.assemble((len(self), len(variables)), blocks)
        total = Forms(self.centre + other.centre, variables, generators, self.error, spread)
        # A sum is off by at most UNIT times its own size, and is exact where that underflows.
        total.error = (self.error + other.error + 4 * UNIT * total.size) * (1 + 6 * UNIT)
        return total if intervals.all_finite(total.error) else total.checked()

    __add__ = plus

    def __sub__(self, other: Forms) -> Forms:
        return self + -other

    @np.errstate(all="ignore")
    def mapped(self, weight: Matrix, bias: Floats | None = None) -> Forms:
        """Return weight @ self + bias, where a 1-D weight is a diagonal."""
        if weight.ndim == 1:
            generators = matrices.scale_rows(self.generators, weight)
        else:
            generators = matrices.packed(weight @ self.generators)
        centre = intervals.times(weight, self.centre)
        error = intervals.product_error(weight, self.size, self.error, bias)
        centre = centre if bias is None else centre + bias
        result = Forms(centre, self.variables, generators, error, _spread(generators))
        return result if intervals.all_finite(result.size + error) else result.checked()
