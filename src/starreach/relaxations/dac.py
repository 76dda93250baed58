"""The relaxations of the DAC audio certifier, as a baseline for `transformers="dac"`.

They are in sections 4 and 5 of the paper that docs/reproduction.md cites. The slopes are the
paper's. The offsets come from our rigorous residual: they equal the paper's wherever its plane is
valid and touches the function, and correct it elsewhere.
"""

import numpy as np

from starreach.base.arrays import Floats
from starreach.relaxations import planes as joint
from starreach.relaxations.functions import Fn, Fn2, apply, apply2
from starreach.relaxations.planes import residual
from starreach.relaxations.polygon import XL, XU, YL, YU, LinearRelaxation, box_bounds


def _square_slopes(l: Floats, u: Floats) -> tuple[Floats, Floats]:
    """Return the lower and upper slopes for x². The lower line stays non-negative, for a log."""
    cases = [(l <= 0) & (u >= 0), (l > 0) & (3 * l < u), (u < 0) & (3 * u > l)]
    return np.select(cases, [0.0, 4 * l, 4 * u], l + u), l + u


def _log_slopes(l: Floats, u: Floats) -> tuple[Floats, Floats]:
    """Return the lower and upper slopes for log x: the chord's, and the tangent's at the middle."""
    return np.where(u - l < 1e-4, 0.0, np.log(u / l) / (u - l)), 2 / (l + u)


def _gate_plane(function: Fn2, bounds: Floats, upper: bool) -> LinearRelaxation:
    """Choose the better of two planes through an anchor, each level along one axis (Table 1)."""
    xl, xu, yl, yu = bounds.T[[XL, XU, YL, YU]]
    positive, negative = yl >= 0, yu < 0
    if upper:
        x, y, other_y = np.where(negative, xl, xu), yu, yl
        other_x, steepest = np.where(negative, xu, xl), negative
        reference_x = np.where(positive, xu, xl)
    else:
        x, y, other_y = np.where(positive, xl, xu), yl, yu
        other_x, steepest = np.where(positive, xu, xl), ~positive
        reference_x = np.where(negative, xu, xl)
    anchor, s = apply2(function, x, y), apply(Fn.SIGMOID, x)
    secant = (anchor - apply2(function, other_x, y)) / (x - other_x)
    a = np.where(steepest, np.fmax(anchor * (1 - s), secant), np.fmin(anchor * (1 - s), secant))
    rate = s * (1 - np.tanh(y) ** 2) if function == Fn2.GATE_TANH else s
    b = np.fmin(rate, (anchor - apply2(function, reference_x, other_y)) / (y - other_y))
    along_x, along_y = residual(function, bounds, a, 0.0), residual(function, bounds, 0.0, b)
    x_gain, y_gain = a * (xl + xu) / 2, b * (yl + yu) / 2
    if upper:
        better = along_x.high + x_gain <= along_y.high + y_gain
    else:
        better = along_x.low + x_gain >= along_y.low + y_gain
    return LinearRelaxation(*np.where(better, along_x, along_y))


@np.errstate(all="ignore")
def planes(
    function: Fn | Fn2, bounds: Floats, p: float = 0.0, q: float = 0.0
) -> tuple[LinearRelaxation, LinearRelaxation]:
    """Relax as `relaxations.planes.planes` does, but by the paper's slopes and on boxes.

    A function that the paper does not cover gets our own planes.
    """
    box = box_bounds(*bounds.T[[XL, XU, YL, YU]])
    if function is Fn2.GATE or function is Fn2.GATE_TANH:
        return _gate_plane(function, box, False), _gate_plane(function, box, True)
    if function is Fn.SQUARE or function is Fn.LOG:
        slopes = (_square_slopes if function is Fn.SQUARE else _log_slopes)(*box.T[[XL, XU]])
        below, above = (residual(function, box, np.nan_to_num(a), 0.0) for a in slopes)
        return below, above
    return joint.planes(function, box, p, q)
