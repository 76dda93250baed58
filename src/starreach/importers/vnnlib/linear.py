"""Linear terms and comparisons, in exact rational arithmetic.

A variable's name starts with X for an input, and with Y for an output. Within bars it stands
for that variable's magnitude, by which a rounded comparison is widened.
"""

import math
import sys
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from starreach.base.errors import UnsupportedError

#: A number's denominator. Any float64, written out in full, is within it.
MAX_BITS = 8_192
ONE = ""
#: Magnitudes and their factors stay under this, so that a product of two is far from overflow.
MAX_MAGNITUDE = 2**60

#: Coefficients by variable. The constant's name is `ONE`.
Term: TypeAlias = dict[str, Fraction]


def magnitude(name: str) -> str:
    return f"|{name}|"


def is_magnitude(name: str) -> bool:
    return name.startswith("|")


def combined(parts: Iterable[tuple[Fraction | int, Term]]) -> Term:
    """Σ factor·term."""
    total: Term = {}
    for factor, part in parts:
        for name, value in part.items():
            value = value if factor == 1 else -value if factor == -1 else factor * value
            value = total[name] = total[name] + value if name in total else value
            top, bottom = value.numerator.bit_length(), value.denominator.bit_length()
            if top - bottom > 1024 or bottom > MAX_BITS:
                raise UnsupportedError("a number is past the range or precision that can be read")
    return {name: value for name, value in total.items() if value}


def below(value: Fraction) -> float:
    """The greatest float that is at most the value."""
    try:
        nearest = value.numerator / value.denominator
    except OverflowError:
        nearest = math.inf
    if abs(nearest) >= sys.float_info.max and abs(value) > sys.float_info.max:
        raise UnsupportedError("a bound or a coefficient is past the range of float64")
    top, bottom = nearest.as_integer_ratio()
    is_above = top * value.denominator > value.numerator * bottom
    return math.nextafter(nearest, -math.inf) if is_above else nearest


class Inequality(NamedTuple):
    """Σ coefficient·variable + constant ≤ 0, or < 0 if strict. Inputs come before outputs."""

    coefficients: tuple[tuple[str, Fraction], ...]
    constant: Fraction
    strict: bool

    @property
    def term(self) -> Term:
        return {**dict(self.coefficients), ONE: self.constant}

    @property
    def is_on_inputs(self) -> bool:
        return self.coefficients[-1][0][0] == "X"

    def holds_at(self, value: Fraction) -> bool:
        return value < 0 if self.strict else value <= 0


class Limit:
    """side·x ≤ value for one input x, or < if strict. The side is 1 above and −1 below.

    `outer` is the least float not below the value, and `inner` the greatest that meets the limit.
    """

    __slots__ = ("inner", "key", "outer", "strict", "value")

    def __init__(self, name: str, side: int, value: Fraction, strict: bool) -> None:
        self.key, self.value, self.strict = (name, side), value, strict
        self.inner = below(value)
        is_float = self.inner.as_integer_ratio() == value.as_integer_ratio()
        self.outer = self.inner if is_float else math.nextafter(self.inner, math.inf)
        if is_float and strict:
            self.inner = math.nextafter(self.inner, -math.inf)

    @property
    def term(self) -> Term:
        name, side = self.key
        return {name: Fraction(side), ONE: -self.value}

    def is_tighter(self, other: "Limit") -> bool:
        return (self.value, not self.strict) < (other.value, not other.strict)

    def contradicts(self, opposite: "Limit") -> bool:
        if self.inner >= -opposite.inner:
            return False
        width = self.value + opposite.value
        return width < 0 or (width == 0 and (self.strict or opposite.strict))


Comparison: TypeAlias = Inequality | Limit


def comparison(term: Term, strict: bool) -> Comparison | bool:
    """term ≤ 0, or < 0 if strict; its truth if it has no variable."""
    coefficients = tuple(sorted(item for item in term.items() if item[0] != ONE))
    atom = Inequality(coefficients, term.get(ONE) or Fraction(0), strict)
    if not coefficients:
        return atom.holds_at(atom.constant)
    if len(coefficients) > 1 or not atom.is_on_inputs:
        return atom
    ((name, factor),) = coefficients
    return Limit(name, 1 if factor > 0 else -1, -atom.constant / abs(factor), strict)
