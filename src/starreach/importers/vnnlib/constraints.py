"""Linear terms, comparisons and their conjunctions, in exact rational arithmetic.

`Conjunction` sorts comparisons into bounds on single inputs, equations between inputs, which it
eliminates, and the remaining inequalities, which are called atoms. `cases` turns those into floats.

A variable's name starts with X for an input, and with Y for an output. A monomial in those is one
more variable, whose name starts with Z, so a polynomial is a linear term too. Within bars a name
stands for that variable's magnitude, by which a rounded comparison is widened.
"""

import math
import sys
from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from itertools import product
from typing import NamedTuple, TypeAlias

from starreach.base import clock
from starreach.base.errors import UnsupportedError

#: A number's denominator. Any float64, written out in full, is within it.
MAX_BITS = 8_192
ONE = ""
#: Magnitudes and their factors stay under this, so that a product of two is far from overflow.
MAX_MAGNITUDE = 2**60
#: The degree of a monomial, and the monomials of one product once it is multiplied out.
MAX_DEGREE, MAX_MONOMIALS = 16, 100_000
#: The search for a contradiction may combine this many coefficients for each one that it is given.
ELIMINATION_EFFORT = 64

#: Coefficients by variable. The constant's name is `ONE`.
Term: TypeAlias = dict[str, Fraction]


def magnitude(name: str) -> str:
    return f"|{name}|"


def is_magnitude(name: str) -> bool:
    return name.startswith("|")


def is_monomial(name: str) -> bool:
    return name.startswith("Z:")


def factors(name: str) -> list[str]:
    """List the inputs and outputs whose product a name stands for, or whose magnitudes' product."""
    return [factor for factor in name.strip("|").removeprefix("Z:").split("*") if factor]


def _product_name(a: str, b: str) -> str:
    if not (a and b):
        return a or b
    if len(names := sorted(factors(a) + factors(b))) > MAX_DEGREE:
        raise UnsupportedError(f"a product has more than {MAX_DEGREE} variables")
    name = "Z:" + "*".join(names)
    return magnitude(name) if is_magnitude(a) else name


def multiplied(a: Term, b: Term) -> Term:
    """Multiply out two terms, which are both in variables or both in magnitudes."""
    if len(a) * len(b) > MAX_MONOMIALS and a.keys() - {ONE} and b.keys() - {ONE}:
        raise UnsupportedError(f"a product is past the limit of {MAX_MONOMIALS:,} monomials")
    clock.check()
    return combined((c, {_product_name(m, n): d for n, d in b.items()}) for m, c in a.items())


def combined(parts: Iterable[tuple[Fraction | int, Term]]) -> Term:
    """Return the sum of each factor times its term."""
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
    """Return the greatest float that is at most the value."""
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


class InputBound:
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

    def is_tighter(self, other: "InputBound") -> bool:
        return (self.value, not self.strict) < (other.value, not other.strict)

    def contradicts(self, opposite: "InputBound") -> bool:
        if self.inner >= -opposite.inner:
            return False
        width = self.value + opposite.value
        return width < 0 or (width == 0 and (self.strict or opposite.strict))


Comparison: TypeAlias = Inequality | InputBound


def comparison(term: Term, strict: bool) -> Comparison | bool:
    """Return the comparison term ≤ 0, or < 0 if strict, or its truth if it has no variable."""
    coefficients = tuple(sorted(item for item in term.items() if item[0] != ONE))
    atom = Inequality(coefficients, term.get(ONE) or Fraction(0), strict)
    if not coefficients:
        return atom.holds_at(atom.constant)
    if len(coefficients) > 1 or not atom.is_on_inputs:
        return atom
    ((name, factor),) = coefficients
    return InputBound(name, 1 if factor > 0 else -1, -atom.constant / abs(factor), strict)


def contradict(atoms: Sequence[Inequality]) -> bool:
    """Tell whether no values at all meet these atoms, by Fourier-Motzkin elimination.

    Bounds on a margin cannot show that for atoms that touch, as y < z and z < y do. Each step adds
    positive multiples of two atoms in exact arithmetic, so True is a proof. The search gives up,
    with False, once it has taken more than `ELIMINATION_EFFORT`.
    """
    effort = ELIMINATION_EFFORT * sum(len(atom.coefficients) for atom in atoms)
    while len(atoms) > 1 and effort > 0:
        clock.check()
        signs = Counter((name, c > 0) for atom in atoms for name, c in atom.coefficients)
        effort -= signs.total()
        pairs = {name: signs[name, True] * signs[name, False] for name, _ in signs}
        if not all(pairs.values()):  # A variable with one sign can meet all of its atoms.
            atoms = [atom for atom in atoms if all(pairs[name] for name, _ in atom.coefficients)]
            continue
        pivot = min(pairs, key=pairs.__getitem__)
        terms = [(atom.term, atom) for atom in atoms]
        rising, falling = ([(t, a) for t, a in terms if s * t.get(pivot, 0) > 0] for s in (1, -1))
        atoms = [atom for term, atom in terms if pivot not in term]
        for (a, first), (b, second) in product(rising, falling):
            if (effort := effort - len(a) - len(b)) < 0:
                return False
            try:
                total = combined([(1 / a[pivot], a), (-1 / b[pivot], b)])
            except UnsupportedError:  # Its numbers have grown too long.
                return False
            constant, strict = total.pop(ONE, Fraction(0)), first.strict or second.strict
            atom = Inequality(tuple(total.items()), constant, strict)
            if total:
                atoms.append(atom)
            elif not atom.holds_at(constant):
                return True
    return False


def _root_above(value: Fraction) -> Fraction:
    """Return a fraction just above the square root of a value, or of 0 if that is negative."""
    scaled = max(value.numerator, 0) * value.denominator << 128
    return Fraction(math.isqrt(scaled) + 1, value.denominator << 64)


#: An input's name, and 1 for its upper limit or −1 for its lower one.
Side: TypeAlias = tuple[str, int]


class Conjunction:
    """An `and` of comparisons, on top of those in `shared`, which is not copied.

    `eliminated` gives some inputs as terms in the others, and no atom or other term reads those.
    Their entries in `limits` mean nothing. If `is_false`, no values meet all the comparisons.
    """

    def __init__(
        self, comparisons: Iterable[Comparison], shared: "Conjunction | None" = None
    ) -> None:
        self.own: dict[Side, InputBound] = {}
        self._given: Mapping[Side, InputBound] = shared.own if shared else {}
        self.atoms: list[Inequality] = list(shared.atoms) if shared else []
        self.eliminated: dict[str, Term] = dict(shared.eliminated) if shared else {}
        self.is_false: bool = shared.is_false if shared else False
        before = len(self.atoms)
        self._add(map(self._without_eliminated, comparisons) if self.eliminated else comparisons)
        if any(atom.is_on_inputs for atom in self.atoms[before:]):
            while not self.is_false and (equations := self._equations()):
                self._solve(equations)

    @property
    def limits(self) -> Mapping[Side, InputBound]:
        return ChainMap(self.own, self._given) if self._given else self.own  # type: ignore[arg-type]

    def _limit(self, name: str, side: int) -> InputBound | None:
        if is_magnitude(name):
            ends = [end.value for s in (-1, 1) if (end := self._limit(name[1:-1], s))]
            is_known = side > 0 and len(ends) == 2 and max(ends) <= MAX_MAGNITUDE
            return InputBound(name, side, max(ends), False) if is_known else None
        return self.own.get((name, side)) or self._given.get((name, side))

    def _add(self, comparisons: Iterable[Comparison | bool]) -> None:
        own, given = self.own, self._given
        for count, item in enumerate(comparisons):
            if count % 1024 == 0:
                clock.check()
            if isinstance(item, InputBound):
                name, side = key = item.key
                if (old := own.get(key) or given.get(key)) is None or item.is_tighter(old):
                    own[key] = item
                    if (opposite := self._limit(name, -side)) and item.contradicts(opposite):
                        self.is_false = True
            elif isinstance(item, Inequality):
                self.atoms.append(item)
            elif not item:
                self.is_false = True

    def _substituted(self, term: Term) -> Term:
        return combined(
            (c, self.eliminated.get(name, {name: Fraction(1)})) for name, c in term.items()
        )

    def _without_eliminated(self, item: Comparison) -> Comparison | bool:
        if self.eliminated.keys().isdisjoint(term := item.term):
            return item
        clock.check()
        return comparison(self._substituted(term), item.strict)

    def _equations(self) -> list[Term]:
        """Find the terms in the inputs that are both at most 0 and at least 0."""
        seen, found = set(), []
        for atom in (atom for atom in self.atoms if atom.is_on_inputs):
            clock.check()
            scale = abs(atom.coefficients[0][1])
            if frozenset(combined([(-1 / scale, atom.term)]).items()) in seen:
                found.append(atom.term)
            seen.add(frozenset(combined([(1 / scale, atom.term)]).items()))
        return found

    def _solve(self, equations: list[Term]) -> None:
        """Eliminate inputs as Gauss does. What was said of each is then said of its term."""
        limits: list[Comparison] = []
        for equation in equations:
            clock.check()
            term = self._substituted(equation)
            if not (names := term.keys() - {ONE}):
                continue  # its own atoms turn true or false below
            sides = {name: [self._limit(name, side) for side in (-1, 1)] for name in names}
            # An input with no limits must go. The least coefficient keeps the others whole.
            pivot = min(sorted(names, reverse=True), key=lambda n: (all(sides[n]), abs(term[n])))
            factor = -1 / term.pop(pivot)
            self.eliminated[pivot] = combined([(factor, term)])
            self.eliminated |= {
                n: self._substituted(t) for n, t in self.eliminated.items() if pivot in t
            }
            limits += filter(None, sides[pivot])
        atoms, self.atoms = self.atoms, []
        self._add(map(self._without_eliminated, [*atoms, *limits]))

    def close(self, missing: Sequence[Side]) -> tuple[Side, ...]:
        """Derive from the atoms each of these limits that is not given, as x ≤ 1 from x + y ≤ 1.

        Returns:
            The sides that are left with no limit.
        """
        wanted = {key for key in missing if key not in self.own and key[0] not in self.eliminated}
        while wanted and not self.is_false:
            found = [limit for atom in self.atoms for limit in self._implied(atom, wanted)]
            if not found:
                break
            self._add(found)
            wanted -= {limit.key for limit in found}
        return tuple(key for key in missing if key in wanted)

    def _implied(self, atom: Inequality, wanted: set[Side]) -> Iterable[InputBound]:
        """Yield limits on each input of an atom, from the least that its other addends can be."""
        clock.check()
        linear, constant = dict(atom.coefficients), atom.constant
        # a·x² + b·x is a·(x − centre)² less a constant, and such a square is at least 0.
        squares = []
        for name, a in atom.coefficients:
            if is_monomial(name) and a > 0 and factors(name) == 2 * [x := factors(name)[0]]:
                centre = -linear.pop(x, Fraction(0)) / (2 * linear.pop(name))
                constant -= a * centre**2
                squares.append((x, a, centre))
        sides = {name: 1 if c > 0 else -1 for name, c in linear.items()}
        # Each addend c·x is least at the limit on the side opposite to its coefficient's.
        least = {
            name: -abs(c) * limit.value
            for name, c in linear.items()
            if (limit := self._limit(name, -sides[name]))
        }
        total = sum(least.values(), constant)
        for name, c in linear.items():
            others_are_limited = len(least) + (name not in least) == len(sides)
            if (name, sides[name]) in wanted and others_are_limited:
                yield InputBound(name, sides[name], (least.get(name, 0) - total) / abs(c), False)
        for (name, a, centre), side in product(squares, (-1, 1)):
            if (name, side) in wanted and len(least) == len(sides):
                yield InputBound(name, side, side * centre + _root_above(-total / a), False)
