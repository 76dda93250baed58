"""Whether one signal's set holds another's, and what lies between the two.

A sweep uses this to carry a verdict from one ε to another, and `radius` to search only what is not
yet proved.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from starreach.base.arrays import Floats
from starreach.perturbations.polynomials import passes, polynomial_bounds
from starreach.perturbations.signal import Monomial, Signal
from starreach.sets.box import Box


def _equal(a: Mapping[Monomial, Floats], b: Mapping[Monomial, Floats]) -> bool:
    return a.keys() == b.keys() and all(np.array_equal(term, b[m]) for m, term in a.items())


def _extends(outer: Signal, inner: Signal) -> bool:
    """Whether the inner signal has the same formula and limits, over ranges that are no wider."""
    if outer.outline != inner.outline or outer.window is not None:
        return False
    twin = dict(zip(outer.factors, inner.factors, strict=True))

    def as_inner(terms: Mapping[Monomial, Floats]) -> dict[Monomial, Floats]:
        return {tuple(twin[p] for p in monomial): term for monomial, term in terms.items()}

    level, before = outer.saturation or (math.inf, {})
    if inner.saturation:
        alike = level == inner.saturation[0] and _equal(as_inner(before), inner.saturation[1])
    else:  # Then the outer one must not saturate within the inner one's ranges.
        zero = np.zeros(outer.shape)
        alike = not (
            before and passes(level, polynomial_bounds(as_inner(before), zero, zero)).any()
        )
    limits = [({twin[p]: w for p, w in row.items()}, bound) for row, bound in outer.limits]
    return (
        alike
        and all(wide.low <= p.low and p.high <= wide.high for wide, p in twin.items())
        and _equal(as_inner(outer.terms), inner.terms)
        and limits == list(inner.limits)
    )


def holds(outer: Signal, inner: Signal) -> bool:
    """Returns True only if the inner signal lies inside the outer one."""
    if outer.is_box:
        wide, narrow = outer.box(), inner.box()
        return wide.contains(narrow.lower) and wide.contains(narrow.upper)
    noise = (outer.low <= inner.low) & (inner.high <= outer.high) & (inner.error <= outer.error)
    ball = inner.ball is None or (outer.ball is not None and outer.ball.holds(inner.ball))
    return bool(noise.all()) and ball and _extends(outer, inner)


def beyond(outer: Signal, inner: Signal, most: int) -> list[Signal]:
    """Lists parts of the outer set that together hold all of it that lies outside the inner one.

    Args:
        outer: A member of a union.
        inner: The same member at a smaller ε, which is already proved.
        most: The whole set is returned in place of more parts than this.
    """
    same_noise = np.array_equal([outer.low, outer.high], [inner.low, inner.high])
    same_noise &= outer.ball == inner.ball
    if not (same_noise and _extends(outer, inner)):
        return [outer]
    # Peel a slab off each side of each range in turn, until the inner box is left.
    low, high, goal, windows = outer.ranges.lower, outer.ranges.upper, inner.ranges, []
    for here in np.eye(len(low), dtype=bool):
        if (cut := np.where(here, goal.lower, low)) @ here > low @ here:
            windows.append(Box(low, np.where(here, cut, high)))
        low = cut
        if (cut := np.where(here, goal.upper, high)) @ here < high @ here:
            windows.append(Box(np.where(here, cut, low), high))
        high = cut
    if not 0 < len(windows) <= most or outer.limits:  # a slab might hold no allowed point
        return [outer]
    return [replace(outer, window=window) for window in windows]
