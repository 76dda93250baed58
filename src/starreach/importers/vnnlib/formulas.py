"""The S-expressions of a VNN-LIB file, and their formulas in disjunctive normal form.

`commands` splits a text into expressions. `FormulaReader` multiplies an expression out into an `or`
of `and`s of the comparisons of `constraints`.
"""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import chain, combinations, pairwise, product
from math import prod
from typing import TypeAlias

from starreach.base import clock
from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.vnnlib.constraints import (
    ONE,
    Comparison,
    InputBound,
    Term,
    combined,
    comparison,
    multiplied,
)

MAX_NESTING = 100

#: A list of nothing but words is a tuple, so that it can be looked up when it comes again.
Expression: TypeAlias = "str | list[Expression] | tuple[str, ...]"
Bracket: TypeAlias = "list[Expression] | tuple[str, ...]"

_TOKEN = re.compile(r'\(([^();"|]+)\)|;[^\n]*|[()]|"[^"]*"|\|[^|]*\||[^\s();]+')

#: Limits on a formula once it is multiplied out.
MAX_DISJUNCTS = 100_000
MAX_ATOMS = 5_000_000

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
    "==": [(1, False), (-1, False)],
}

#: An `or` of `and`s. With no members it is false; one empty member makes it true.
Formula: TypeAlias = list[tuple[Comparison, ...]]


def line_at(text: str, position: int) -> str:
    line = text.count("\n", 0, position) + 1
    return f"line {line}"


def commands(text: str) -> Iterator[tuple[int, Bracket]]:
    """Yield each top-level list, with the position at which it starts."""
    stack: list[list[Expression]] = []
    flat: dict[str, tuple[str, ...]] = {}
    start = 0
    for count, match in enumerate(_TOKEN.finditer(text)):
        if count % 1024 == 0:
            clock.check()
        if not stack:
            start = match.start()
        finished: Bracket
        if words := match[1]:
            finished = flat.get(words) or flat.setdefault(words, tuple(words.split()))
        elif (token := match[0]) == "(":
            stack.append([])
            if len(stack) > MAX_NESTING:
                raise UnsupportedError(
                    f"{line_at(text, start)}: brackets nest past the limit of {MAX_NESTING}; "
                    "flatten them"
                )
            continue
        elif token[0] == ";":
            continue
        elif not stack:
            raise InputError(f"{line_at(text, start)}: {token[:40]!r} stands outside any bracket")
        elif token == ")":
            finished = stack.pop()
        else:
            stack[-1].append(token.strip("|"))
            continue
        if stack:
            stack[-1].append(finished)
        else:
            yield start, finished
    if stack:
        raise InputError(
            f"{line_at(text, start)}: this bracket is never closed; is the file cut short?"
        )


def check_size(disjuncts: int, atoms: int) -> None:
    if disjuncts > MAX_DISJUNCTS or atoms > MAX_ATOMS:
        raise UnsupportedError(
            f"multiplied out, the formula is past the limit of {MAX_DISJUNCTS:,} cases or "
            f"{MAX_ATOMS:,} comparisons; split it into several files"
        )


def all_of(parts: Sequence[Formula]) -> Formula:
    """Multiply out the conjunction of some formulas."""
    if len(parts) == 1:
        return parts[0]
    if (count := prod(map(len, parts))) > 1:
        check_size(count, 0)
        check_size(count, sum(sum(map(len, part)) * count // len(part) for part in parts))
    return [tuple(chain(*choice)) for choice in product(*parts)]


def _joined(parts: Sequence[Formula], conjunction: bool) -> Formula:
    return all_of(parts) if conjunction else [member for part in parts for member in part]


def _head(expression: Bracket) -> tuple[str, Sequence[Expression]]:
    if not expression or not isinstance(expression[0], str):
        raise InputError("a bracket does not start with an operator")
    return expression[0], expression[1:]


class FormulaReader:
    """Reads expressions. `names` holds the term behind each variable and each defined constant."""

    def __init__(self) -> None:
        self.names: dict[str, Term] = {}
        self._known: dict[tuple[tuple[str, ...], bool], Formula] = {}
        self._limits: dict[object, InputBound] = {}

    def term(self, expression: Expression) -> Term:
        """Read an arithmetic expression as a polynomial."""
        if isinstance(expression, str):
            if expression in self.names:
                return self.names[expression]
            if not _NUMBER.fullmatch(expression):
                raise InputError(f"{expression[:40]!r} is neither a number nor a declared variable")
            return {ONE: Fraction(*Decimal(expression).as_integer_ratio())}
        clock.check()
        operator, arguments = _head(expression)
        if operator not in ("+", "-", "*", "/") or not arguments:
            raise UnsupportedError(f"({operator[:40]} …) is not a term; use +, -, * and /")
        first, *rest = map(self.term, arguments)
        if operator == "-" and not rest:
            return combined([(-1, first)])
        if operator in "+-":
            return combined([(1, first), *((1 if operator == "+" else -1, t) for t in rest)])
        for factor in rest:
            if operator == "/" and not set(factor) <= {ONE}:
                raise UnsupportedError("a term divides by a variable; multiply both sides by it")
            if operator == "/" and not factor.get(ONE):
                raise InputError("a term divides by zero")
            first = multiplied({ONE: 1 / factor[ONE]} if operator == "/" else factor, first)
        return first

    def _compared(self, a: Expression, b: Expression, side: int, strict: bool) -> Formula:
        difference = combined([(side, self.term(a)), (-side, self.term(b))])
        return self._formula_of(comparison(difference, strict))

    def _formula_of(self, result: Comparison | bool) -> Formula:
        clock.check()
        if isinstance(result, bool):
            return [()] if result else []
        if isinstance(result, InputBound):  # equal limits are one object, so boxes compare quickly
            key = result.key, result.value.as_integer_ratio(), result.strict
            result = self._limits.setdefault(key, result)
        return [(result,)]

    def formula(self, expression: Expression, positive: bool = True) -> Formula:
        """Multiply out an expression, or its negation unless `positive`."""
        if isinstance(expression, list):
            return self._compound(expression, positive)
        if isinstance(expression, tuple):
            if (known := self._known.get((expression, positive))) is None:
                known = self._known[expression, positive] = self._compound(expression, positive)
            return known
        if expression not in ("true", "false"):
            raise InputError(f"{expression[:40]!r} stands where a comparison should")
        return [()] if (expression == "true") == positive else []

    def _compound(self, expression: Bracket, positive: bool) -> Formula:
        operator, arguments = _head(expression)
        if operator == "!" and arguments:  # a formula with a label
            return self.formula(arguments[0], positive)
        if operator == "not" and len(arguments) == 1:
            return self.formula(arguments[0], not positive)
        if operator == "=>" and len(arguments) >= 2:
            operator, arguments = "or", [*(["not", a] for a in arguments[:-1]), arguments[-1]]
        if operator in ("distinct", "!=") and len(arguments) >= 2:
            check_size(0, len(arguments) ** 2)
            operator, arguments = "and", [["not", ["=", *p]] for p in combinations(arguments, 2)]
        if operator in ("and", "or"):
            clock.check()
            parts, disjuncts, atoms = [], 0, 0
            conjunction = (operator == "and") == positive
            for argument in arguments:
                parts.append(part := self.formula(argument, positive))
                if len(part) > 1 or not conjunction:
                    # Checked as it grows, to refuse many large parts before they are built.
                    disjuncts, atoms = disjuncts + len(part), atoms + sum(map(len, part))
                    check_size(0 if conjunction else disjuncts, atoms)
            return _joined(parts, conjunction)
        if operator not in _RELATIONS or len(arguments) < 2:
            raise UnsupportedError(
                f"({operator[:40]} …) with {len(arguments)} operands is not a formula; "
                "use and, or, not, =>, <=, <, >=, > and ="
            )
        comparisons = [
            self._compared(a, b, side if positive else -side, strict == positive)
            for a, b in pairwise(arguments)
            for side, strict in _RELATIONS[operator]
        ]
        return _joined(comparisons, positive)
