"""An `and` of comparisons, sorted into limits on single inputs, ties between inputs, and atoms."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import TypeAlias

from starreach.base import clock
from starreach.base.errors import InputError
from starreach.importers.vnnlib.linear import (
    MAX_MAGNITUDE,
    ONE,
    Comparison,
    Inequality,
    Limit,
    Term,
    combined,
    comparison,
    is_magnitude,
)

#: An input's name, and 1 for its upper limit or −1 for its lower one.
Side: TypeAlias = tuple[str, int]


class Conjunction:
    """The comparisons, on top of those in `shared`, which is not copied.

    `ties` gives some inputs as terms in the others, and no atom or other tie reads those. Their
    entries in `limits` mean nothing. If `is_false`, no values meet all the comparisons.
    """

    def __init__(
        self, comparisons: Iterable[Comparison], shared: "Conjunction | None" = None
    ) -> None:
        self.own: dict[Side, Limit] = {}
        self._given: Mapping[Side, Limit] = shared.own if shared else {}
        self.atoms: list[Inequality] = list(shared.atoms) if shared else []
        self.ties: dict[str, Term] = dict(shared.ties) if shared else {}
        self.is_false: bool = shared.is_false if shared else False
        before = len(self.atoms)
        self._add(map(self._untied, comparisons) if self.ties else comparisons)
        if any(atom.is_on_inputs for atom in self.atoms[before:]):
            while not self.is_false and (equations := self._equations()):
                self._solve(equations)

    @property
    def limits(self) -> Mapping[Side, Limit]:
        return ChainMap(self.own, self._given) if self._given else self.own  # type: ignore[arg-type]

    def _limit(self, name: str, side: int) -> Limit | None:
        if is_magnitude(name):
            ends = [end.value for s in (-1, 1) if (end := self._limit(name[1:-1], s))]
            is_known = side > 0 and len(ends) == 2 and max(ends) <= MAX_MAGNITUDE
            return Limit(name, side, max(ends), False) if is_known else None
        return self.own.get((name, side)) or self._given.get((name, side))

    def _add(self, comparisons: Iterable[Comparison | bool]) -> None:
        own, given = self.own, self._given
        for count, item in enumerate(comparisons):
            if count % 1024 == 0:
                clock.check()
            if isinstance(item, Limit):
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
        return combined((c, self.ties.get(name, {name: Fraction(1)})) for name, c in term.items())

    def _untied(self, item: Comparison) -> Comparison | bool:
        if self.ties.keys().isdisjoint(term := item.term):
            return item
        clock.check()
        return comparison(self._substituted(term), item.strict)

    def _equations(self) -> list[Term]:
        """Terms in the inputs that are both at most 0 and at least 0."""
        seen, found = set(), []
        for atom in (atom for atom in self.atoms if atom.is_on_inputs):
            clock.check()
            scale = abs(atom.coefficients[0][1])
            if frozenset(combined([(-1 / scale, atom.term)]).items()) in seen:
                found.append(atom.term)
            seen.add(frozenset(combined([(1 / scale, atom.term)]).items()))
        return found

    def _solve(self, equations: list[Term]) -> None:
        """Gaussian elimination. What was said of a tied input is then said of its term."""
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
            self.ties[pivot] = combined([(factor, term)])
            self.ties |= {n: self._substituted(t) for n, t in self.ties.items() if pivot in t}
            limits += filter(None, sides[pivot])
        atoms, self.atoms = self.atoms, []
        self._add(map(self._untied, [*atoms, *limits]))

    def close(self, missing: Sequence[Side]) -> None:
        """Derive from the atoms each of these limits that is not given, as x ≤ 1 from x + y ≤ 1."""
        wanted = {key for key in missing if key not in self.own and key[0] not in self.ties}
        while wanted and not self.is_false:
            found = [limit for atom in self.atoms for limit in self._implied(atom, wanted)]
            if not found:
                name, side = next(key for key in missing if key in wanted)
                raise InputError(
                    f"{name.removeprefix('X:')} has no {'upper' if side > 0 else 'lower'} bound; "
                    "give it one"
                )
            self._add(found)
            wanted -= {limit.key for limit in found}

    def _implied(self, atom: Inequality, wanted: set[Side]) -> Iterable[Limit]:
        clock.check()
        sides = {name: 1 if c > 0 else -1 for name, c in atom.coefficients}
        # Each addend c·x is least at the limit on the side opposite to its coefficient's.
        least = {
            name: -abs(c) * limit.value
            for name, c in atom.coefficients
            if (limit := self._limit(name, -sides[name]))
        }
        total = sum(least.values(), atom.constant)
        for name, c in atom.coefficients:
            others_are_limited = len(least) + (name not in least) == len(sides)
            if (name, sides[name]) in wanted and others_are_limited:
                yield Limit(name, sides[name], (least.get(name, 0) - total) / abs(c), False)
