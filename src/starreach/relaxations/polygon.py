"""The records that relaxations take and give: pre-activation bounds and linear relaxations.

They have a module of their own, which does not load numba, so that a `Star` can be used without it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Floats


class PreActivationBounds(NamedTuple):
    """The joint range of an elementwise function's operands: a box with its corners cut off.

    It holds the points of [xl, xu] × [yl, yu] with sl ≤ kx·x + ky·y ≤ su and dl ≤ kx·x − ky·y ≤ du,
    for positive kx and ky. A function of one variable reads xl and xu only.
    """

    xl: float
    xu: float
    yl: float
    yu: float
    kx: float
    ky: float
    sl: float
    su: float
    dl: float
    du: float


#: The columns of an array with `PreActivationBounds` in each row.
XL, XU, YL, YU, KX, KY, SL, SU, DL, DU = range(len(PreActivationBounds._fields))


class LinearRelaxation(NamedTuple):
    """Parallel planes around each element: low ≤ f(x, y) − a·x − b·y ≤ high."""

    a: Floats
    b: Floats
    low: Floats
    high: Floats


#: In a table of planes, [i, UNDER] and [i, OVER] are the relaxations that are best under and over
#: element i. Along the last axis, operand k has its slope at SLOPE + k.
UNDER, OVER = range(2)
SLOPE, LOW, HIGH = 0, 2, 3


def box_bounds(xl: ArrayLike, xu: ArrayLike, yl: ArrayLike = 0.0, yu: ArrayLike = 0.0) -> Floats:
    """Make pre-activation bounds from intervals alone, with no corner cut.

    The arguments are the ends of x and y, and are broadcast to n elements.

    Returns:
        An array [n, 10] with a `PreActivationBounds` in each row. Its kx and ky scale each box to a
        square.
    """
    sides = np.array(np.broadcast_arrays(xl, xu, yl, yu), np.float64).reshape(4, -1)
    with np.errstate(all="ignore"):
        scales = 2 / (sides[[XU, YU]] - sides[[XL, YL]])
    scales[~((scales > 1e-100) & (scales < 1e100))] = 1.0
    uncut = np.broadcast_to([[-np.inf], [np.inf], [-np.inf], [np.inf]], sides.shape)
    return np.ascontiguousarray(np.vstack([sides, scales, uncut]).T)
