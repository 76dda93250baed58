"""One box of inputs with its unsafe outputs, and its translation to floats."""

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.errors import UnsupportedError
from starreach.importers.vnnlib.formulas import Atom
from starreach.specs.box import Box
from starreach.specs.property import Property


class Limit(NamedTuple):
    """side·x ≤ value, or < unless `closed`. The smaller of two limits is the tighter."""

    value: Fraction
    closed: bool


#: Limits by (input, side), where the side is 1 for an upper limit and −1 for a lower one.
Limits: TypeAlias = Mapping[tuple[int, int], Limit]


def index(name: str) -> int:
    return int(name[2:])


def below(value: Fraction) -> float:
    """The greatest float that is at most the value."""
    if abs(value) > sys.float_info.max:
        raise UnsupportedError("a bound or a coefficient is past the range of float64")
    nearest = float(value)
    return nearest if nearest <= value else math.nextafter(nearest, -math.inf)


def _inside(limit: Limit) -> float:
    value = below(limit.value)
    return math.nextafter(value, -math.inf) if value == limit.value and not limit.closed else value


@dataclass(frozen=True, eq=False)
class Case:
    """The inputs within `limits` are unsafe where all the atoms of any one clause hold."""

    inputs: int
    limits: Limits
    clauses: list[tuple[Atom, ...]] = field(default_factory=list)

    def _side(self, side: int) -> Iterable[Limit]:
        return (self.limits[i, side] for i in range(self.inputs))

    def box(self, shape: tuple[int, ...], dtype: type[np.floating] = np.float64) -> Box:
        """Rounded outward, so that a proof covers the decimals as written, and cast to `dtype`."""
        sides = np.array([[below(-limit.value) for limit in self._side(s)] for s in (-1, 1)])
        most = np.finfo(dtype).max
        lower, upper = np.minimum(sides, sides.clip(-most, most).astype(dtype))
        return Box(lower.reshape(shape), -upper.reshape(shape))

    def witness_box(self, dtype: type[np.floating]) -> tuple[Floats, Floats]:
        """The values of this type that are inside the limits as written.

        An input whose limits hold none, such as one pinned to 0.1, gets their midpoint.
        """
        with np.errstate(over="ignore"):
            inner = np.array([[_inside(limit) for limit in self._side(s)] for s in (-1, 1)])
            cast = inner.astype(dtype)
        cast = np.where(cast > inner, np.nextafter(cast, dtype(-np.inf)), cast)
        lower, upper = 0.0 - cast[0].astype(np.float64), cast[1].astype(np.float64)
        for i in np.flatnonzero(lower > upper).tolist():
            lower[i] = upper[i] = (self.limits[i, 1].value - self.limits[i, -1].value) / 2
        return lower, upper

    @property
    def is_rounded(self) -> bool:
        """Whether some coefficient of an output is not a float."""
        atoms = (atom for clause in self.clauses for atom in clause)
        return any(below(c) != c for atom in atoms for _, c in atom.coefficients)

    def safe(self, sizes: Floats) -> Property:
        """A property that implies safety while each |y[j]| ≤ sizes[j]: some atom of each fails."""
        never = Atom((), Fraction(-1), False)
        atoms = [(k, atom) for k, clause in enumerate(self.clauses) for atom in clause or [never]]
        weight, bias = np.zeros((len(atoms), len(sizes))), np.empty(len(atoms))
        for row, (_, atom) in enumerate(atoms):
            constant = atom.constant
            for name, coefficient in atom.coefficients:
                rounded = weight[row, index(name)] = below(coefficient)
                constant -= (coefficient - Fraction(rounded)) * Fraction(sizes[index(name)])
            bias[row] = below(constant)
        return Property(weight, bias, np.array([k for k, _ in atoms]))

    def is_unsafe(self, y: Array) -> bool:
        """Decided exactly, for flat outputs."""

        def holds(atom: Atom) -> bool:
            terms = (c * Fraction(float(y[index(name)])) for name, c in atom.coefficients)
            return atom.holds_at(sum(terms, atom.constant))

        return bool(np.isfinite(y).all()) and any(all(map(holds, c)) for c in self.clauses)
