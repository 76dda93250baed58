"""The joint range of two operands: a box with its corners cut off.

A region is (xl, xu, yl, yu, kx, ky, sl, su, dl, du): the points of the box with
sl ≤ kx·x + ky·y ≤ su and dl ≤ kx·x − ky·y ≤ du, for positive kx and ky.
"""

from typing import TypeAlias

from starreach.base.arrays import Floats
from starreach.base.jit import kernel
from starreach.base.rounding import UNIT

Region: TypeAlias = tuple[float, float, float, float, float, float, float, float, float, float]
XL, XU, YL, YU, KX, KY, SL, SU, DL, DU = range(10)


@kernel
def region_at(regions: Floats, i: int) -> Region:
    r = regions
    return r[i, 0], r[i, 1], r[i, 2], r[i, 3], r[i, 4], r[i, 5], r[i, 6], r[i, 7], r[i, 8], r[i, 9]


@kernel
def outline(region: Region, points: Floats) -> tuple[float, float]:
    """Write a closed path to points[:8, :2], and return how far off it may be in x and in y.

    Each point is where the lines of two neighbouring constraints meet, so the path covers every
    edge of the region even if some constraints are slack. Tightening them first removes overshoot.
    """
    xl, xu, yl, yu, kx, ky, sl, su, dl, du = region
    pl, pu, ql, qu = kx * xl, kx * xu, ky * yl, ky * yu
    size = max(abs(pl), abs(pu)) + max(abs(ql), abs(qu))
    # A side that is narrow beside its offset would lose more to rounding than the cuts gain.
    if not 1e-100 < size < min(1e8 * min(pu - pl, qu - ql), 1e100):
        for k in range(8):
            points[k, 0] = xu if k < 2 or k > 5 else xl
            points[k, 1] = yu if k < 4 else yl
        return 0.0, 0.0
    sl, su, dl, du = max(sl, pl + ql), min(su, pu + qu), max(dl, pl - qu), min(du, pu - ql)
    pu = min(pu, (su + du) / 2, su - ql, du + qu)
    pl = max(pl, (sl + dl) / 2, sl - qu, dl + ql)
    qu = min(qu, (su - dl) / 2, su - pl, pu - dl)
    ql = max(ql, (sl - du) / 2, sl - pu, pl - du)
    su = min(su, pu + qu, 2 * pu - dl, 2 * qu + du)
    sl = max(sl, pl + ql, 2 * pl - du, 2 * ql + dl)
    du = min(du, pu - ql, 2 * pu - sl, su - 2 * ql)
    dl = max(dl, pl - qu, 2 * pl - su, sl - 2 * qu)
    # Each bound above is a valid consequence, rounded at most 2⁸ times by UNIT·size.
    pad = 512 * UNIT * size
    pl, ql, sl, dl = pl - pad, ql - pad, sl - pad, dl - pad
    pu, qu, su, du = pu + pad, qu + pad, su + pad, du + pad
    ps = (pu, su - qu, qu + dl, pl, pl, sl - ql, ql + du, pu)
    qs = (su - pu, qu, qu, pl - dl, sl - pl, ql, ql, pu - du)
    for k in range(8):
        points[k, 0], points[k, 1] = ps[k] / kx, qs[k] / ky
    return pad / kx, pad / ky
