"""One star around a non-linear function of one or two others.

The result is z = a·x + b·y + mid + radius·ε for a narrow strip and a fresh variable ε. Other planes
that bound the function become constraints on ε. Slopes are only guesses: each plane's offset comes
from a rigorous residual.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from types import ModuleType

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Floats, Ints
from starreach.relaxations.functions import UNARY_FUNCTIONS, Fn, Fn2, apply, apply2, kinks
from starreach.relaxations.polygon import (
    DL,
    DU,
    KX,
    KY,
    SL,
    SU,
    XL,
    XU,
    YL,
    YU,
    LinearRelaxation,
    box_bounds,
)
from starreach.sets.enclosure import Enclosure
from starreach.sets.forms import Forms
from starreach.sets.intervals import midpoint_radius
from starreach.sets.predicate import Predicate

#: An error under this fraction of a value's size is rounding, and is not worth a variable.
NEGLIGIBLE = 1e-10
#: Sides of a strip, as the sign s in s·(f − a·x − b·y) ≤ limit.
BELOW, ABOVE, BOTH = (-1.0,), (1.0,), (-1.0, 1.0)


def _planes() -> ModuleType:
    """The kernels, which load numba. Stars that are only mapped and cut never need them."""
    with clock.paused():
        from starreach.relaxations import planes

    return planes


def region_of(function: Fn | Fn2, operands: Sequence[Enclosure]) -> Floats:
    """The operands' box, with its corners cut by what they have in common."""
    region = box_bounds(*(b for x in operands for b in (x.lower, x.upper)))
    if function is Fn2.MAXIMUM:
        region[:, [KX, KY]] = 1.0
    if len(operands) == 2:
        x, y = operands[0].forms.mapped(region[:, KX]), operands[1].forms.mapped(region[:, KY])
        region[:, [SL, SU, DL, DU]] = np.transpose([*(x + y).bounds(), *(x - y).bounds()])
    return region


def gaps(function: Fn | Fn2, operands: Sequence[Enclosure], p: float, q: float) -> Floats:
    """How wide each unit's strip would be over the operands' box; 0 if that is only rounding."""
    box = box_bounds(*(b for x in operands for b in (x.lower, x.upper)))
    strip = _planes().strip(function, box, p, q)
    with np.errstate(all="ignore"):
        width = strip.high - strip.low
        return np.where(width > NEGLIGIBLE * _size(operands), width, 0.0)


def _size(operands: Sequence[Enclosure]) -> Floats:
    """The scale of each unit's rounding. A constant may be small only by cancellation."""
    size = np.sum([np.abs(x.forms.centre) + x.forms.spread for x in operands], axis=0)
    moving = np.any([x.forms.spread > 0 for x in operands], axis=0)
    return np.asarray(np.where(moving, size, size.max(initial=0.0)) + 1e-280)


def _candidates(
    function: Fn | Fn2, region: Floats, p: float, q: float
) -> Iterator[tuple[LinearRelaxation, tuple[float, ...]]]:
    """Strips, each with the sides that may be faces of the function's convex hull."""
    planes, (xl, xu, yl, yu) = _planes(), region.T[[XL, XU, YL, YU]]
    bends = kinks(function, p, q)

    def sloped(a: Floats | float, b: Floats | float = 0.0) -> LinearRelaxation:
        slopes = (np.nan_to_num(s, nan=0.0, posinf=0.0, neginf=0.0) for s in (a, b))
        return planes.residual(function, region, *slopes, p, q)  # type: ignore[no-any-return]

    if function is Fn2.MAXIMUM:
        yield from ((sloped(a, 1 - a), BELOW) for a in (0.0, 1.0))
    elif isinstance(function, Fn) and len(bends) == 1:
        slope = UNARY_FUNCTIONS[function].slope
        before, after = slope(bends[0], p, q), slope(np.inf, p, q)
        yield from ((sloped(a), BELOW if before < after else ABOVE) for a in (before, after))
    elif isinstance(function, Fn2):
        # The plane through a corner and its two neighbours: for x·y, exactly McCormick's.
        f = [[apply2(function, x, y) for y in (yl, yu)] for x in (xl, xu)]
        for i, j in np.ndindex(2, 2):
            a, b = (f[1][j] - f[0][j]) / (xu - xl), (f[i][1] - f[i][0]) / (yu - yl)
            if function is Fn2.PRODUCT:
                a, b = (yl, yu)[j], (xl, xu)[i]
            yield sloped(a, b), BELOW if i == j else ABOVE
    else:
        step = (xu - xl) / 16
        chords = [(xl, xl + step), (xu - step, xu)]
        if bends:
            chords = list(combinations((xl, *(np.clip(t, xl, xu) for t in bends), xu), 2))
        for left, right in chords:
            rise = apply(function, right, p, q) - apply(function, left, p, q)
            yield sloped(rise / (right - left)), BOTH
    if function is Fn2.MAXIMUM or not bends:
        yield from zip(planes.planes(function, region, p, q), (BELOW, ABOVE), strict=True)


def _faces(
    function: Fn | Fn2, region: Floats, base: LinearRelaxation, p: float, q: float
) -> tuple[Ints, Floats, Floats]:
    """Rows w·(z, x, y) ≤ limit that cut into the base strip: (unit, w, limit), deepest first."""
    found = []
    for strip, sides in _candidates(function, region, p, q):
        for sign in sides:
            limit, loose = (strip.high, base.high) if sign > 0 else (-strip.low, -base.low)
            slopes = sign * np.array([base.a - strip.a, base.b - strip.b])
            reach = np.maximum(slopes * region.T[[XL, YL]], slopes * region.T[[XU, YU]])
            depth = reach.sum(axis=0) + loose - limit
            units = np.flatnonzero(np.isfinite(depth) & (depth > 1e-7 * (base.high - base.low)))
            weights = sign * np.array([np.ones(len(region)), -strip.a, -strip.b]).T
            found.append(np.column_stack([np.arange(len(region)), depth, limit, weights])[units])
    unit, depth, limit, *columns = np.unique(np.vstack(found), axis=0).T
    order = np.argsort(-depth, kind="stable")
    return unit[order].astype(np.int64), np.transpose(columns)[order], limit[order]


@np.errstate(all="ignore")
def relax(
    function: Fn | Fn2,
    operands: Sequence[Enclosure],
    p: float = 0.0,
    q: float = 0.0,
    *,
    region: Floats | None = None,
    slack: Floats | None = None,
    max_rows: float = np.inf,
) -> Enclosure:
    """Enclose function(*operands) ± slack, over the bounds that the operands carry.

    Of the new constraints, the `max_rows` that cut deepest are kept.
    """
    planes = _planes()
    region = region_of(function, operands) if region is None else region
    base = planes.strip(function, region, p, q)
    forms = Forms.constant(*midpoint_radius(base.low, base.high))
    for slope, operand in zip((base.a, base.b), operands, strict=False):
        forms = operand.forms.mapped(slope) + forms
    predicate = Predicate.all(operand.predicate for operand in operands)
    result = Enclosure.of(forms, predicate, *planes.image(function, region, p, q))
    if slack is not None:
        result = result.widened(slack)

    rounding = NEGLIGIBLE * (_size(operands) + np.abs(forms.centre))
    error = result.forms.error
    forms = result.forms.named(np.flatnonzero(np.isfinite(error) & (error > rounding)))
    bent = np.flatnonzero(np.isfinite(error) & (base.high - base.low > rounding))
    if len(bent) and max_rows >= 1:
        bent_base = LinearRelaxation(*(column[bent] for column in base))
        units, weights, limits = _faces(function, region[bent], bent_base, p, q)
        count = int(min(len(units), max_rows))
        units, weights, limits = bent[units[:count]], weights[:count], limits[:count]
        excess = Forms.constant(-limits, None if slack is None else slack[units])
        for weight, term in zip(weights.T, [forms, *(x.forms for x in operands)], strict=False):
            excess = term.take(units).mapped(weight) + excess
        predicate &= Predicate.nonpositive(excess)
    # No LP can improve on the image of an exact range.
    tight = len(operands) == 1 and (operands[0].tight or not operands[0].predicate.groups)
    return replace(result, forms=forms, predicate=result.predicate & predicate, tight=tight)
