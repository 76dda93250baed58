"""Interval arithmetic on polynomials in bounded parameters, rounded outward.

A polynomial maps each monomial, which is a tuple of parameters, to the array that it multiplies.
A `Signal` keeps its terms in this form.
"""

import math
from collections.abc import Mapping
from typing import Protocol, TypeVar

import numpy as np

from starreach.base.arrays import Bools, Floats
from starreach.base.errors import InputError
from starreach.base.rounding import down, gamma, up
from starreach.sets.box import Box


class Factor(Protocol):
    """A number from `low` to `high`, as a `Parameter` is."""

    @property
    def low(self) -> float: ...

    @property
    def high(self) -> float: ...


_Monomial = TypeVar("_Monomial", bound=tuple[Factor, ...])


def monomial_size(monomial: tuple[Factor, ...]) -> float:
    """Returns the largest magnitude of a product of parameters."""
    return math.prod(max(-parameter.low, parameter.high) for parameter in monomial)


def magnitude(terms: Mapping[_Monomial, Floats]) -> Floats:
    """Returns an upper bound on the magnitude of a polynomial over its parameters' ranges."""
    parts = (monomial_size(monomial) * np.abs(term) for monomial, term in terms.items())
    return sum(parts, np.zeros(())) * (1 + gamma(len(terms) + 16))


def sum_up(a: Floats, b: Floats) -> Floats:
    """Returns an upper bound on a + b, which is exact where the sum is."""
    if not (a.any() and b.any()):
        return a + b
    from starreach.sets.intervals import add_up

    return add_up(a, b)


def product_bounds(low: Floats, high: Floats, *factors: Floats | float) -> tuple[Floats, Floats]:
    """Returns bounds on n·f, for n from `low` to `high` and f among or between the factors."""
    products = np.array([end * factor for end in (low, high) for factor in factors])
    least, most = products.min(axis=0), products.max(axis=0)
    return np.where(least, down(least), 0.0), np.where(most, up(most), 0.0)


@np.errstate(over="ignore", invalid="ignore")
def polynomial_bounds(terms: Mapping[_Monomial, Floats], low: Floats, high: Floats) -> Box:
    """Returns a box around a polynomial plus anything from `low` to `high`."""
    for monomial, term in terms.items():
        if monomial:
            least = most = np.ones(())
            for parameter in monomial:
                least, most = product_bounds(least, most, parameter.low, parameter.high)
            least, most = product_bounds(least, most, term)
            low, high = -sum_up(-low, -least), sum_up(high, most)
    fixed = next((term for monomial, term in terms.items() if not monomial), np.zeros(low.shape))
    lower, upper = -sum_up(-fixed, -low), sum_up(fixed, high)
    if not (np.isfinite(lower).all() and np.isfinite(upper).all()):
        raise InputError("the set is infinite or holds a NaN; lower eps")
    return Box(lower, upper)


def passes(level: float, box: Box) -> Bools:
    """Says which values of a box can lie beyond ±level."""
    return (box.lower < -level) | (box.upper > level)
