"""One star around a non-linear function of one or two others: the approx-star method.

The result is z = a·x + b·y + mid + radius·ε, from a linear relaxation with parallel sides and a
fresh variable ε. Other planes that bound the function become constraints on ε, which gives the
triangle for a ReLU (Tran et al., FM 2019) and McCormick's envelope for a product. Slopes are only
guesses: each plane's offset comes from a rigorous bound on the residual.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations
from types import ModuleType

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Floats, Ints
from starreach.base.errors import InputError
from starreach.base.rounding import LIBM, TINY, UNIT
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
from starreach.sets.predicate import Predicate

#: An error under this fraction of a value's size is rounding, and is not worth a variable.
NEGLIGIBLE = 1e-10
#: The sides of a linear relaxation, as the sign s in s·(f − a·x − b·y) ≤ limit.
BELOW, ABOVE, BOTH = (-1.0,), (1.0,), (-1.0, 1.0)
_POINT = box_bounds(0.0, 0.0)


@cache
def _planes() -> ModuleType:
    """Return the kernels, which load numba. Stars that are only mapped and cut never need them."""
    with clock.paused():
        from starreach.relaxations import planes

    return planes


def preactivation_bounds(function: Fn | Fn2, operands: Sequence[Enclosure]) -> Floats:
    """Return the operands' box, with its corners cut off by what they have in common."""
    if len(operands) == 1:  # Exact splitting comes here for every piece, so it has to be quick.
        bounds = _POINT.repeat(len(operands[0]), axis=0)
        bounds[:, XL], bounds[:, XU] = operands[0].lower, operands[0].upper
        return bounds
    bounds = box_bounds(*(b for x in operands for b in (x.lower, x.upper)))
    if function is Fn2.MAXIMUM:
        bounds[:, [KX, KY]] = 1.0
    x, y = operands[0].forms.mapped(bounds[:, KX]), operands[1].forms.mapped(bounds[:, KY])
    bounds[:, [SL, SU, DL, DU]] = np.transpose([*(x + y).bounds(), *(x - y).bounds()])
    return bounds


def gaps(function: Fn | Fn2, operands: Sequence[Enclosure], p: float, q: float) -> Floats:
    """Return how wide each unit's relaxation is over the operands' box, or 0 for only rounding."""
    box = box_bounds(*(b for x in operands for b in (x.lower, x.upper)))
    relaxation = _planes().parallel(function, box, p, q)
    with np.errstate(all="ignore"):
        width = relaxation.high - relaxation.low
        return np.where(width > NEGLIGIBLE * _size(operands), width, 0.0)


def _size(operands: Sequence[Enclosure]) -> Floats:
    """Return the scale of each unit's rounding. A constant may be small only by cancellation."""
    first, last = operands[0].forms, operands[-1].forms
    size = first.size if len(operands) == 1 else first.size + last.size
    return np.where(first.spread + last.spread > 0, size, size.max(initial=0.0)) + 1e-280


def _candidates(
    function: Fn | Fn2, bounds: Floats, p: float, q: float
) -> Iterator[tuple[LinearRelaxation, tuple[float, ...]]]:
    """Yield relaxations, each with the sides that may be faces of the function's convex hull."""
    planes, (xl, xu, yl, yu) = _planes(), bounds.T[[XL, XU, YL, YU]]
    bends = kinks(function, p, q)

    def sloped(a: Floats | float, b: Floats | float = 0.0) -> LinearRelaxation:
        slopes = (np.nan_to_num(s, nan=0.0, posinf=0.0, neginf=0.0) for s in (a, b))
        return planes.residual(function, bounds, *slopes, p, q)  # type: ignore[no-any-return]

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
        yield from zip(planes.planes(function, bounds, p, q), (BELOW, ABOVE), strict=True)


def _faces(
    function: Fn | Fn2, bounds: Floats, base: LinearRelaxation, p: float, q: float
) -> tuple[Ints, Floats, Floats]:
    """Return the rows w·(z, x, y) ≤ limit that cut into `base`, deepest first: units, w, limits."""
    found = []
    for relaxation, sides in _candidates(function, bounds, p, q):
        for sign in sides:
            limit, loose = (
                (relaxation.high, base.high) if sign > 0 else (-relaxation.low, -base.low)
            )
            slopes = sign * np.array([base.a - relaxation.a, base.b - relaxation.b])
            rise = np.maximum(slopes * bounds.T[[XL, YL]], slopes * bounds.T[[XU, YU]])
            depth = rise.sum(axis=0) + loose - limit
            units = np.flatnonzero(np.isfinite(depth) & (depth > 1e-7 * (base.high - base.low)))
            weights = sign * np.array([np.ones(len(bounds)), -relaxation.a, -relaxation.b]).T
            found.append(np.column_stack([np.arange(len(bounds)), depth, limit, weights])[units])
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
    bounds: Floats | None = None,
    slack: Floats | None = None,
    max_rows: float = np.inf,
) -> Enclosure:
    """Enclose function(*operands) ± slack, over the bounds that the operands carry.

    Args:
        function: An elementwise function.
        operands: Its one or two operands, of equal length n.
        p: The function's first parameter.
        q: Its second.
        bounds: The pre-activation bounds, [n, 10], if more is known than the operands show.
        slack: How far each true value may be from the function's, [n].
        max_rows: How many new constraints to keep. Those that cut deepest are kept.
    """
    planes = _planes()
    bounds = preactivation_bounds(function, operands) if bounds is None else bounds
    base = planes.parallel(function, bounds, p, q)
    middle = base.low / 2 + base.high / 2
    forms = operands[0].forms.mapped(base.a, middle)
    predicate = operands[0].predicate & operands[-1].predicate
    if len(operands) == 2:
        forms = forms + operands[1].forms.mapped(base.b)
    forms = forms.widened(np.maximum(base.high - middle, middle - base.low))
    result = Enclosure.of(forms, predicate, *planes.image(function, bounds, p, q))
    if slack is not None:
        result = result.widened(slack)

    rounding = NEGLIGIBLE * (_size(operands) + np.abs(result.forms.centre))
    error = result.forms.error
    forms = result.forms.named((np.isfinite(error) & (error > rounding)).nonzero()[0])
    if max_rows >= 1 and len(
        bent := np.flatnonzero(np.isfinite(error) & (base.high - base.low > rounding))
    ):
        bent_base = LinearRelaxation(*(column[bent] for column in base))
        units, weights, limits = _faces(function, bounds[bent], bent_base, p, q)
        count = int(min(len(units), max_rows))
        units, weights, limits = bent[units[:count]], weights[:count], limits[:count]
        excess = Forms.constant(-limits, None if slack is None else slack[units])
        for weight, term in zip(weights.T, [forms, *(x.forms for x in operands)], strict=False):
            excess = term.take(units).mapped(weight) + excess
        predicate &= Predicate.nonpositive(excess)
    # No LP can improve on the image of an exact range.
    tight = len(operands) == 1 and (operands[0].tight or not operands[0].predicate.groups)
    return Enclosure(forms, result.predicate & predicate, result.lower, result.upper, tight)


def product(x: Enclosure, y: Enclosure) -> Enclosure:
    """Enclose x·y, over ranges from LPs."""
    return relax(Fn2.PRODUCT, [x.settled(), y.settled()])


@np.errstate(all="ignore")
def divided(x: Enclosure, divisors: Floats) -> Enclosure:
    """Return x over a vector of numbers."""
    if not divisors.all():
        raise InputError("cannot divide a star by 0")
    result = x.mapped(1 / divisors)
    # Each reciprocal is off by one rounding, or by up to four where it is subnormal.
    return result.widened(8 * UNIT * np.maximum(-result.lower, result.upper))


@np.errstate(all="ignore")
def power(x: Enclosure, exponent: float) -> Enclosure:
    """Enclose x to a power: a whole one by repeated squaring, any other through exp and log."""
    x = x.settled()
    if exponent == 1 or x.predicate.is_impossible:
        return x
    if exponent == 0:
        return Enclosure.point(np.ones(len(x))).given(x.predicate)
    if exponent < 0 and ((x.lower <= 0) & (x.upper >= 0)).any():
        raise InputError("cannot divide by a star that may be 0; cut that part off with `within`")
    if not exponent.is_integer():
        if (x.lower < -NEGLIGIBLE * x.forms.size).any():
            raise InputError(f"a star that may be below 0 has no power {exponent:g}")
        x = x.within(np.zeros(len(x)), x.upper)
    if exponent == -1 or exponent == 0.5:
        return relax(Fn.RECIPROCAL if exponent < 0 else Fn.SQRT, [x])
    if not exponent.is_integer():
        result = relax(Fn.EXP, [relax(Fn.LOG, [x]).mapped(np.full(len(x), exponent)).settled()])
    elif exponent < 0:
        result = power(power(x, -1.0), -exponent)
    elif exponent % 2:
        result = product(x, power(x, exponent - 1))
    else:
        result = relax(Fn.SQUARE, [power(x, exponent / 2)])
    # A power is monotone on each side of 0, so its extremes are among these three values.
    values = np.array([x.lower, x.upper, np.clip(0.0, x.lower, x.upper)]) ** exponent
    slack = LIBM * np.abs(values) + TINY
    return result.within((values - slack).min(axis=0), (values + slack).max(axis=0))
