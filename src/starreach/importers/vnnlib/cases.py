"""One case of a VNN-LIB file: a set of inputs with its unsafe outputs.

The case is exact, and the engines work in floats. So it rounds outward to give them a box and a
property, and it rounds inward and checks exactly to give a witness.
"""

import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, reduce
from operator import mul
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.errors import UnsupportedError
from starreach.importers.vnnlib.constraints import (
    MAX_MAGNITUDE,
    ONE,
    Inequality,
    InputBound,
    Side,
    Term,
    below,
    factors,
    is_magnitude,
    is_monomial,
    magnitude,
)
from starreach.properties.linear import Property
from starreach.sets.box import Box

#: A cast to float32 moves x by at most CAST·|x| + FLUSH: half an ulp, or all of a subnormal.
CAST, FLUSH = Fraction(1, 2**24), Fraction(1, 2**126)
#: A witness gives up at most this many of its last bits to make its equations exact.
SPARE_BITS = 12
#: VNN-COMP's checker lets a comparison of inputs alone fail by this much after their cast.
INPUT_TOLERANCE = Fraction(1, 10_000)


class VariablePositions(NamedTuple):
    """The position of each input and each output, by name and in order."""

    inputs: dict[str, int]
    outputs: dict[str, int]
    #: What the names say of the input's shape: (6,) for X_5, and (2, 3) for X_1_2.
    shape: tuple[int, ...]


class ExactPoint(NamedTuple):
    """Flat inputs that meet a case's bounds and equations. `exact` has those that `x` rounds."""

    x: Floats
    exact: dict[int, Fraction]

    def __call__(self, position: int) -> Fraction:
        return self.exact.get(position, Fraction(self.x[position]))


@dataclass(frozen=True, eq=False)
class UnsafeCase:
    """Inputs that meet the bounds and equations are unsafe where all atoms of some clause hold.

    Engines see the model's outputs followed by the `constrained` inputs and monomials, so an atom
    on those is like any other. In their box, an eliminated input stands for its distance from its
    term. A case with `unbounded` sides has no box, and only its parts `within` a radius do.
    """

    variables: VariablePositions
    limits: Mapping[Side, InputBound]
    eliminated: Mapping[str, Term]
    unbounded: tuple[Side, ...] = ()
    clauses: list[tuple[Inequality, ...]] = field(default_factory=list)
    constrained: list[str] = field(default_factory=list)

    def add(self, clause: tuple[Inequality, ...]) -> None:
        """Add a clause. All must be added before the case is used in any other way."""
        self.clauses.append(clause)
        if names := {name for atom in clause for name, _ in atom.coefficients if name[0] in "XZ"}:
            self.constrained[:] = sorted(names.union(self.constrained))

    def within(self, radius: int) -> "UnsafeCase":
        """Return the part that goes this far on each unbounded side, from 0 or the other limit."""
        if not self.unbounded:
            return self
        limits = dict(self.limits)
        for name, side in self.unbounded:
            other = self.limits.get((name, -side))
            start = max(-other.value, Fraction(0)) if other else Fraction(0)
            limits[name, side] = InputBound(name, side, start + radius, False)
        return replace(self, limits=limits, unbounded=())

    def beyond(self, radius: int) -> Iterator["UnsafeCase"]:
        """Yield a part for each unbounded side. Together they cover what `within` leaves out."""
        inner = self.within(radius).limits
        for name, side in self.unbounded:
            limit = InputBound(name, -side, -inner[name, side].value, False)
            others = tuple(key for key in self.unbounded if key != limit.key)
            yield replace(self, limits={**self.limits, limit.key: limit}, unbounded=others)

    def fixed_value(self, name: str) -> Fraction | None:
        """Return the one value that the limits leave an input, if they leave only one."""
        if name in self.eliminated:
            term = self.eliminated[name]
            return term.get(ONE, Fraction(0)) if term.keys() <= {ONE} else None
        low, high = (self.limits.get((name, side)) for side in (-1, 1))
        return high.value if low and high and high.value == -low.value else None

    @property
    def elimination_key(self) -> object:
        return frozenset((name, frozenset(term.items())) for name, term in self.eliminated.items())

    @cached_property
    def _names(self) -> set[str]:
        atoms = (atom for clause in self.clauses for atom in clause)
        return {name.strip("|") for atom in atoms for name, _ in atom.coefficients}

    @cached_property
    def columns(self) -> Mapping[str, int]:
        outputs = self.variables.outputs
        if not self.constrained:
            return outputs
        return outputs | {name: k for k, name in enumerate(self.constrained, len(outputs))}

    @cached_property
    def _ends(self) -> tuple[Floats, Floats]:
        """The negated lower bounds and the upper ones, [2, inputs], rounded outward and inward."""
        zero = InputBound(ONE, 1, Fraction(0), False)
        limits = [
            zero if name in self.eliminated else self.limits[name, side]
            for side in (-1, 1)
            for name in self.variables.inputs
        ]
        ends = [[limit.outer for limit in limits], [limit.inner for limit in limits]]
        outer, inner = np.reshape(ends, (2, 2, -1))
        return outer, inner

    def _size(self, name: str) -> Fraction:
        return max(self.limits[name, -1].value, self.limits[name, 1].value)

    def _largest_sum(self, term: Term) -> Fraction:
        """Bound the sum of the magnitudes of the term's addends."""
        return sum((abs(c) * (self._size(n) if n else 1) for n, c in term.items()), Fraction(0))

    def _cast_error(self, term: Term) -> Fraction:
        """Bound how far the term moves when each of its inputs is cast to float32."""
        return CAST * self._largest_sum(term) + FLUSH * sum(map(abs, term.values()))

    def box(self, shape: tuple[int, ...], dtype: type[np.floating] = np.float64) -> Box:
        """Return a box that holds the decimals as written, and their casts to `dtype`."""
        outer, most = self._ends[0].copy(), np.finfo(dtype).max
        for name, term in self.eliminated.items():
            if any(abs(c) < sys.float_info.min for c in term.values()):
                raise UnsupportedError(f"the equation for {name} is past the range of float64")
            if dtype is np.float32 and not is_copy(term):
                # The term's inputs are cast, and so is its value.
                outer[:, self.variables.inputs[name]] = -below(-2 * self._cast_error(term) - FLUSH)
        outer = np.maximum(outer, outer.clip(-most, most).astype(dtype))
        return Box(-outer[0].reshape(shape), outer[1].reshape(shape))

    def point(self, near: Array, dtype: type[np.floating]) -> ExactPoint:
        """Move a point of the box into the case, with values of `dtype` wherever it allows one.

        An input whose limits hold none, such as one pinned to 0.1, gets their midpoint.
        """
        inner = self._ends[1]
        with np.errstate(over="ignore"):
            cast, x = inner.astype(dtype), near.ravel().astype(dtype).astype(np.float64)
        cast = np.where(cast > inner, np.nextafter(cast, dtype(-np.inf)), cast)
        lower, upper = 0.0 - cast[0].astype(np.float64), cast[1].astype(np.float64)
        point = ExactPoint(np.clip(x, lower, upper), {})
        if (lower > upper).any():
            names = list(self.variables.inputs)
            for i in np.flatnonzero(lower > upper).tolist():
                low, high = (self.limits[names[i], side].value for side in (-1, 1))
                point.x[i] = point.exact[i] = (high - low) / 2
        return self._on_equations(point, lower, upper, dtype) if self.eliminated else point

    def _on_equations(
        self, point: ExactPoint, lower: Floats, upper: Floats, dtype: type[np.floating]
    ) -> ExactPoint:
        """Round the terms' inputs to ever coarser grids, until each term's value has `dtype`."""
        at, terms = self.variables.inputs, self.eliminated.values()
        tied = [at[name] for name in self.eliminated]
        moved = [at[name] for name in {name for term in terms for name in term} - {ONE}]

        def completed(x: Floats) -> tuple[ExactPoint, bool]:
            result = ExactPoint(x, dict(point.exact))
            for i, term in zip(tied, terms, strict=True):
                value = sum((c * (result(at[n]) if n else 1) for n, c in term.items()), Fraction(0))
                below(value)  # It refuses a value that is past the range of float64.
                result.x[i], result.exact[i] = float(value), value
            with np.errstate(over="ignore"):
                return result, all(float(dtype(x[i])) == result(i) for i in [*tied, *moved])

        first, is_exact = completed(point.x)
        # A multiple of the coefficients' denominators keeps each addend a binary fraction.
        whole = math.lcm(*(c.denominator for term in terms for n, c in term.items() if n))
        if is_exact or whole > 2**SPARE_BITS:
            return first
        unit = np.abs(first.x[[*tied, *moved]]).max() * float(np.finfo(dtype).eps)
        for bits in range(SPARE_BITS):
            step, x = whole * 2.0 ** (math.frexp(unit)[1] + bits - 1), first.x.copy()
            with np.errstate(all="ignore"):
                ends = np.ceil(lower[moved] / step), np.floor(upper[moved] / step)
                on_grid = np.clip(np.round(x[moved] / step), *ends) * step
            is_inside = (lower[moved] <= on_grid) & (on_grid <= upper[moved])
            x[moved] = np.where(is_inside, on_grid, x[moved])
            result, is_exact = completed(x)
            if is_exact:
                return result
        return first

    @property
    def is_rounded(self) -> bool:
        """Whether `safe` needs the outputs' magnitudes, as for a coefficient that is no float."""
        pairs = (pair for clause in self.clauses for atom in clause for pair in atom.coefficients)
        return any(
            n[:2] == "|Y" or (n[0] == "Y" and below(c) != c) or is_monomial(n.strip("|"))
            for n, c in pairs
        )

    def _most(self, name: str, sizes: Floats) -> Fraction:
        """Bound a variable's magnitude, given `sizes`, which bound those of the outputs."""
        if is_monomial(name):
            size = math.prod((self._most(n, sizes) for n in factors(name)), start=Fraction(1))
        elif name in self.variables.outputs:
            size = Fraction(sizes[self.variables.outputs[name]])
        else:
            size = (
                self._largest_sum(self.eliminated[name])
                if name in self.eliminated
                else self._size(name)
            )
        if size > MAX_MAGNITUDE:
            raise UnsupportedError("an assertion's arithmetic may overflow; declare the type real")
        return size

    def _monomial_cast_error(self, name: str, sizes: Floats) -> Fraction:
        """Bound how far a monomial moves when each of its inputs is cast to float32."""
        plain = cast = Fraction(1)
        for factor in factors(name):
            size = self._most(factor, sizes)
            plain, cast = plain * size, cast * (size + (CAST * size + FLUSH) * (factor[0] == "X"))
        return cast - plain

    def safe(self, sizes: Floats, dtype: type[np.floating] = np.float64) -> Property:
        """Return a property which implies that some atom of each clause fails.

        Args:
            sizes: A bound on the magnitude of each output, which pays for rounded coefficients.
            dtype: The type to which the engines see the inputs cast. The atoms are about the
                inputs as written.
        """
        never = Inequality((), Fraction(-1), False)
        atoms = [(k, atom) for k, clause in enumerate(self.clauses) for atom in clause or [never]]
        weight, bias = np.zeros((len(atoms), len(self.columns))), np.empty(len(atoms))
        for row, (_, atom) in enumerate(atoms):
            constant = atom.constant
            for name, coefficient in atom.coefficients:
                if is_magnitude(name):  # Its coefficient is negative.
                    constant += coefficient * self._most(name[1:-1], sizes)
                    continue
                column = self.columns[name]
                rounded = weight[row, column] = below(coefficient)
                size = self._size(name) if name[0] == "X" else Fraction(sizes[column])
                constant -= (coefficient - Fraction(rounded)) * size
                if name[0] == "X" and dtype is np.float32:
                    constant -= self._cast_error({name: Fraction(rounded)})
                elif is_monomial(name) and dtype is np.float32:
                    error = self._monomial_cast_error(name, sizes)
                    constant -= (abs(coefficient) + coefficient - Fraction(rounded)) * error
            bias[row] = below(constant)
        return Property(weight, bias, np.array([k for k, _ in atoms]))

    def possible(self, lower: Floats, upper: Floats) -> "UnsafeCase":
        """Drop the clauses with an atom that fails wherever the columns are in these ranges."""

        def may_hold(atom: Inequality) -> bool:
            if is_magnitude(atom.coefficients[-1][0]):
                return True
            ends = [(c, (lower if c > 0 else upper)[self.columns[n]]) for n, c in atom.coefficients]
            if not all(math.isfinite(end) for _, end in ends):
                return True
            return atom.holds_at(sum((c * Fraction(end) for c, end in ends), atom.constant))

        return replace(self, clauses=[c for c in self.clauses if all(map(may_hold, c))])

    def is_unsafe(self, point: ExactPoint, y: Array, cast: Array | None = None) -> bool:
        """Decide in exact arithmetic whether a point and its outputs meet some clause.

        Args:
            point: The inputs as they are written in a result.
            y: The flat outputs.
            cast: The flat inputs in the model's type. If they are given, the clause must hold for
                them too, as VNN-COMP's checker asks: exactly if an atom has an output, and
                otherwise within `INPUT_TOLERANCE`.
        """
        inputs, outputs, _ = self.variables
        if not (np.isfinite(y).all() and (cast is None or np.isfinite(cast).all())):
            return False

        def values_at(x: ExactPoint) -> dict[str, Fraction]:
            def value(name: str) -> Fraction:
                return x(inputs[name]) if name in inputs else Fraction(float(y[outputs[name]]))

            values = {name: reduce(mul, map(value, factors(name))) for name in self._names}
            return values | {magnitude(name): abs(value) for name, value in values.items()}

        readings = [(values_at(point), Fraction(0))]
        if cast is not None and point.exact:  # Any other input already has the model's type.
            rounded = ExactPoint(cast.astype(np.float64), {})
            readings.append((values_at(rounded), INPUT_TOLERANCE))
            for name, term in self.eliminated.items():
                value = sum(c * (rounded(inputs[n]) if n else 1) for n, c in term.items())
                if term.keys() - {ONE} and abs(value - rounded(inputs[name])) > INPUT_TOLERANCE:
                    return False

        def holds(atom: Inequality, values: dict[str, Fraction], tolerance: Fraction) -> bool:
            total = sum((c * values[n] for n, c in atom.coefficients), atom.constant)
            has_output = any(n in outputs for name, _ in atom.coefficients for n in factors(name))
            return atom.holds_at(total if has_output else total - tolerance)

        return any(
            all(holds(atom, *reading) for atom in clause for reading in readings)
            for clause in self.clauses
        )


def is_copy(term: Term) -> bool:
    return list(term.values()) == [1] and ONE not in term
