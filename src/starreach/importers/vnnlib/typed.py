"""Assertions of VNN-LIB 2.0 whose constants and arithmetic have a floating-point type.

For a proof, `TypedReader` widens each comparison by a bound on its rounding (Higham, Accuracy and
Stability of Numerical Algorithms, SIAM, 2002, chapter 3). For a witness, `holds` evaluates it in
the type itself.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache, reduce
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from starreach.base.errors import UnsupportedError
from starreach.importers.vnnlib.constraints import (
    MAX_MAGNITUDE,
    ONE,
    InputBound,
    Term,
    combined,
    comparison,
    magnitude,
    multiplied,
)
from starreach.importers.vnnlib.formulas import Expression, Formula, FormulaReader

#: np.float32 or np.float64.
Float: TypeAlias = Any
#: Of one operation, so that their roundings together stay well under 1.
MAX_OPERANDS = 2**20

_SIGNS = {ONE: Fraction(1)}, {ONE: Fraction(-1)}
_APPLY: dict[Any, Callable[[Any, Any], Any]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"==": operator.eq, "!=": operator.ne},
}


def _exact(value: Any) -> Fraction:
    return Fraction(float(value))


@lru_cache(maxsize=2**12)
def nearest(text: str, dtype: Float) -> Any:
    """Round a decimal to `dtype` once, where going through float64 could round it twice."""
    value = Fraction(Decimal(text))
    if abs(value) >= _exact(np.finfo(dtype).max):
        raise UnsupportedError(f"the number {text[:40]} is past the range of {dtype.__name__}")
    first = dtype(float(value))
    other = np.nextafter(first, dtype(np.inf if value > _exact(first) else -np.inf))
    # A tie is a float64, so `first` has settled it correctly.
    return other if abs(_exact(other) - value) < abs(_exact(first) - value) else first


def _gain(factors: Iterable[Fraction]) -> Fraction:
    """Return the most that a product of some of the factors can be."""
    return prod((factor for factor in factors if factor > 1), start=Fraction(1))


def _words(expression: Expression) -> Iterator[str]:
    if isinstance(expression, str):
        yield expression
    else:
        for operand in expression[1:]:
            yield from _words(operand)


def _type_of(sides: Sequence[Expression], types: Mapping[str, str]) -> Float | None:
    """Return the type that a comparison's variables share, as the package has checked."""
    for word in (word for side in sides for word in _words(side) if word[1:2] == ":"):
        dtype = np.dtype(types[word[2:].partition("[")[0]])
        return dtype.type if dtype.kind == "f" else np.float64  # It holds a fixed integer exactly.
    return None


def holds(formula: Expression, values: Mapping[str, float], types: Mapping[str, str]) -> bool:
    """Evaluate a formula as the standard does, in its variables' type and from left to right."""
    head, parts = formula[0], formula[1:]
    if head in ("and", "or"):
        return (all if head == "and" else any)(holds(part, values, types) for part in parts)
    dtype = _type_of(parts, types) or np.float64

    def value(term: Expression) -> Any:
        if isinstance(term, str):
            return dtype(values[term]) if term in values else nearest(term, dtype)
        first, *rest = map(value, term[1:])
        return -first if term[0] == "-" and not rest else reduce(_APPLY[term[0]], rest, first)

    with np.errstate(all="ignore"):
        return bool(_APPLY[head](*map(value, parts)))


class _Rounded(NamedTuple):
    """A computed value is within `error` of `term`. Errors are terms in variables' magnitudes."""

    term: Term
    error: Term
    #: No value on the way is above this, while every variable's magnitude is at most 1.
    growth: Fraction

    @property
    def size(self) -> Term:
        own = {name and magnitude(name): abs(c) for name, c in self.term.items()}
        return combined([(1, own), (1, self.error)])


class TypedReader(FormulaReader):
    """Widens each comparison, so that it holds wherever the exact or the rounded one does."""

    def __init__(self, types: Mapping[str, str]) -> None:
        super().__init__()
        self.types = types

    def _rounded(self, expression: Expression, dtype: Float, is_free: bool = False) -> _Rounded:
        """Bound an expression's rounding. With `is_free`, its outermost operation is exact."""
        term = self.term(expression)
        if isinstance(expression, str):
            if expression in self.names:
                return _Rounded(term, {}, Fraction(1))
            gap = abs(_exact(nearest(expression, dtype)) - term[ONE])
            return _Rounded(term, {ONE: gap} if gap else {}, abs(term[ONE]))
        parts = [self._rounded(operand, dtype) for operand in expression[1:]]
        if is_product := expression[0] == "*":
            parts = [p for p in parts if p.error or p.term not in _SIGNS] or parts[:1]
        if len(parts) == 1:
            return parts[0]._replace(term=term)
        growth = _gain(p.growth for p in parts) if is_product else sum(p.growth for p in parts)
        if growth > MAX_MAGNITUDE or len(parts) > MAX_OPERANDS:
            raise UnsupportedError("an assertion's arithmetic may overflow; declare the type real")
        # n operands take n − 1 roundings of relative size u = eps/2, in whatever order.
        unit = Fraction(0) if is_free else _exact(np.finfo(dtype).eps) / 2
        relative = (len(parts) - 1) * unit / (1 - (len(parts) - 1) * unit)
        if is_product:
            error = _product_error(parts, relative, dtype)
        else:
            error = combined(pair for p in parts for pair in ((1, p.error), (relative, p.size)))
        return _Rounded(term, error, Fraction(growth))

    def _side(self, own: Expression, other: Expression, dtype: Float, strict: bool) -> _Rounded:
        """Bound the rounding of the side `own` of a comparison with `other`.

        Rounding is monotone, so against a constant c the last one costs at most a step of c.
        """
        is_binary = not isinstance(own, str) and len(own) == 3
        if not (is_binary and isinstance(other, str) and other not in self.names):
            return self._rounded(own, dtype)
        side, limit = self._rounded(own, dtype, is_free=True), abs(nearest(other, dtype))
        # fl(t) < c needs t < c, and a sum is rounded to 0 only if it is 0.
        is_sign = own[0] == "*" and any(part in ("1.0", "-1.0") for part in own[1:])
        if strict or is_sign or (own[0] != "*" and not limit):
            return side
        step = _exact(np.spacing(limit))
        return side._replace(error=combined([(1, side.error), (step, {ONE: Fraction(1)})]))

    def _compared(self, a: Expression, b: Expression, side: int, strict: bool) -> Formula:
        if (dtype := _type_of([a, b], self.types)) is None:
            raise UnsupportedError("a comparison has no variable, and so no type; remove it")
        left, right = self._side(a, b, dtype, strict), self._side(b, a, dtype, strict)
        exact = combined([(side, left.term), (-side, right.term)])
        result = comparison(combined([(1, exact), (-1, left.error), (-1, right.error)]), strict)
        if isinstance(result, InputBound) and isinstance(
            written := comparison(exact, strict), InputBound
        ):
            result.inner = written.inner  # A witness keeps to the decimals too, where it can.
        return self._formula_of(result)


def _product_error(parts: list[_Rounded], relative: Fraction, dtype: Float) -> Term:
    """Bound the error of a product whose roundings together have this relative size."""
    one = {ONE: Fraction(1)}
    size = reduce(multiplied, (part.size for part in parts))
    exact = reduce(multiplied, (part._replace(error={}).size for part in parts))
    pairs = [(1 + relative, size), (Fraction(-1), exact)]
    if relative:
        # Each product may underflow by half a subnormal, which the later factors then scale. This
        # term names every partial product's magnitude, and so has each checked for overflow.
        tiny = _exact(np.finfo(dtype).smallest_subnormal) * len(parts)
        tiny *= _gain(part.size.get(ONE, Fraction(0)) for part in parts if _is_constant(part))
        later = (combined([(1, one), (1, part.size)]) for part in parts if not _is_constant(part))
        pairs.append((tiny, reduce(multiplied, later, one)))
    return combined(pairs)


def _is_constant(part: _Rounded) -> bool:
    return part.size.keys() <= {ONE}
