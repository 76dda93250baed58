"""Linear terms and formulas, in exact rational arithmetic."""

import re
from collections.abc import Container, Sequence
from fractions import Fraction
from itertools import chain, pairwise, product
from math import prod
from typing import NamedTuple, TypeAlias

from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.vnnlib.syntax import Expression

#: Limits on a formula once it is multiplied out into an `or` of `and`s.
MAX_DISJUNCTS = 100_000
MAX_ATOMS = 5_000_000
#: A number's numerator and denominator. Any float64, written out in full, is within it.
MAX_BITS = 8_192

_NUMBER = re.compile(
    r"[+-]?([0-9]{1,1200}(\.[0-9]{0,1200})?|\.[0-9]{1,1200})([eE][+-]?[0-9]{1,3})?"
)
#: For a pair (a, b), the sides s and strictness of the atoms s·(a − b) ≤ 0 that must all hold.
_RELATIONS = {
    "<=": [(1, False)],
    "<": [(1, True)],
    ">=": [(-1, False)],
    ">": [(-1, True)],
    "=": [(1, False), (-1, False)],
}
_ONE = ""

#: Coefficients by variable. The constant's name is empty.
Term: TypeAlias = dict[str, Fraction]


class Atom(NamedTuple):
    """Σ coefficient·variable + constant ≤ 0, or < 0 if strict."""

    coefficients: tuple[tuple[str, Fraction], ...]
    constant: Fraction
    strict: bool

    def holds_at(self, value: Fraction) -> bool:
        return value < 0 if self.strict else value <= 0


#: An `or` of `and`s. With no members it is false; one empty member makes it true.
Formula: TypeAlias = list[tuple[Atom, ...]]


def _combined(parts: Sequence[tuple[Fraction | int, Term]]) -> Term:
    total: Term = {}
    for factor, part in parts:
        for name, value in part.items():
            value = value if factor == 1 else factor * value
            value = total[name] = total[name] + value if name in total else value
            top, bottom = value.numerator.bit_length(), value.denominator.bit_length()
            if top - bottom > 1024 or bottom > MAX_BITS:
                raise UnsupportedError("a number is past the range or precision that can be read")
    return {name: value for name, value in total.items() if value}


def _head(expression: list[Expression]) -> tuple[str, list[Expression]]:
    if not expression or not isinstance(expression[0], str):
        raise InputError("a bracket does not start with an operator")
    return expression[0], expression[1:]


def term(expression: Expression, declared: Container[str]) -> Term:
    if isinstance(expression, str):
        if expression in declared:
            return {expression: Fraction(1)}
        if not _NUMBER.fullmatch(expression):
            raise InputError(f"{expression[:40]!r} is neither a number nor a declared variable")
        return {_ONE: Fraction(expression)}
    operator, arguments = _head(expression)
    if operator not in ("+", "-", "*", "/") or not arguments:
        raise UnsupportedError(f"({operator[:40]} …) is not a linear term; use +, -, * and /")
    first, *rest = (term(argument, declared) for argument in arguments)
    if operator == "-" and not rest:
        return _combined([(-1, first)])
    if operator in "+-":
        return _combined([(1, first), *((1 if operator == "+" else -1, t) for t in rest)])
    for factor in rest:
        if operator == "*" and set(first) <= {_ONE}:
            first, factor = factor, first
        if not set(factor) <= {_ONE}:
            raise UnsupportedError("a term multiplies or divides by a variable; it must be linear")
        value = factor.get(_ONE, Fraction(0))
        if operator == "/" and not value:
            raise InputError("a term divides by zero")
        first = _combined([(value if operator == "*" else 1 / value, first)])
    return first


def _check_size(disjuncts: int, atoms: int) -> None:
    if disjuncts > MAX_DISJUNCTS or atoms > MAX_ATOMS:
        raise UnsupportedError(
            f"multiplied out, the formula is past the limit of {MAX_DISJUNCTS:,} cases or "
            f"{MAX_ATOMS:,} comparisons; split it into several files"
        )


def all_of(parts: Sequence[Formula]) -> Formula:
    count = prod(map(len, parts))
    _check_size(count, 0)
    _check_size(count, sum(sum(map(len, part)) * count // len(part) for part in parts if part))
    return [tuple(chain(*choice)) for choice in product(*parts)]


def _joined(parts: Sequence[Formula], conjunction: bool) -> Formula:
    if conjunction:
        return all_of(parts)
    return [member for part in parts for member in part]


def _comparison(a: Term, b: Term, side: int, strict: bool) -> Formula:
    difference = _combined([(side, a), (-side, b)])
    constant = difference.pop(_ONE, Fraction(0))
    atom = Atom(tuple(sorted(difference.items())), constant, strict)
    return [(atom,)] if difference else [()] * atom.holds_at(constant)


def formula(expression: Expression, declared: Container[str], positive: bool = True) -> Formula:
    """The expression multiplied out, or its negation unless `positive`."""
    if isinstance(expression, str):
        if expression not in ("true", "false"):
            raise InputError(f"{expression[:40]!r} stands where a comparison should")
        return [()] * ((expression == "true") == positive)
    operator, arguments = _head(expression)
    if operator == "not" and len(arguments) == 1:
        return formula(arguments[0], declared, not positive)
    if operator == "=>" and len(arguments) >= 2:
        operator, arguments = "or", [*(["not", a] for a in arguments[:-1]), arguments[-1]]
    if operator in ("and", "or"):
        parts, disjuncts, atoms = [], 0, 0
        for argument in arguments:
            parts.append(formula(argument, declared, positive))
            disjuncts, atoms = disjuncts + len(parts[-1]), atoms + sum(map(len, parts[-1]))
            # Checked as it grows, so that many large parts are refused before they are built.
            _check_size(0 if (operator == "and") == positive else disjuncts, atoms)
        return _joined(parts, (operator == "and") == positive)
    if operator not in _RELATIONS or len(arguments) < 2:
        raise UnsupportedError(
            f"({operator[:40]} …) with {len(arguments)} operands is not a formula; "
            "use and, or, not, =>, <=, <, >=, > and ="
        )
    comparisons = [
        _comparison(a, b, side if positive else -side, strict == positive)
        for a, b in pairwise(term(argument, declared) for argument in arguments)
        for side, strict in _RELATIONS[operator]
    ]
    return _joined(comparisons, positive)
