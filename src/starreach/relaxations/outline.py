"""The corners of a region, for kernels."""

from starreach.base.arrays import Floats
from starreach.base.rounding import UNIT
from starreach.jit.compiler import kernel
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
    PreActivationBounds,
)

#: A path has a row for each corner, anticlockwise, so corner k + 4 is opposite corner k.
CORNERS = 8
X, Y = range(2)
#: Relative to the scaled operands' size. Tightening the sides takes under 64 roundings of it.
PAD = 512 * UNIT


@kernel
def region_at(regions: Floats, i: int) -> PreActivationBounds:
    r = regions[i]
    return PreActivationBounds(r[XL], r[XU], r[YL], r[YU], r[KX], r[KY], r[SL], r[SU], r[DL], r[DU])


@kernel
def outline(region: PreActivationBounds, path: Floats) -> tuple[float, float]:
    """Write the corners to `path`, and return how far off they may be in x and in y.

    Each point is where the lines of two neighbouring constraints meet, so the path covers every
    edge of the region even if some constraints are slack. Tightening them first removes overshoot.
    """
    xl, xu, yl, yu, kx, ky, sl, su, dl, du = region
    pl, pu, ql, qu = kx * xl, kx * xu, ky * yl, ky * yu
    size = max(abs(pl), abs(pu)) + max(abs(ql), abs(qu))
    # A side that is narrow beside its offset would lose more to rounding than the cuts gain.
    if not 1e-100 < size < min(1e8 * min(pu - pl, qu - ql), 1e100):
        for k in range(CORNERS):
            path[k, X] = xu if k < 2 or k > 5 else xl
            path[k, Y] = yu if k < 4 else yl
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
    pad = PAD * size  # each bound above is a valid consequence, but for its rounding
    pl, ql, sl, dl = pl - pad, ql - pad, sl - pad, dl - pad
    pu, qu, su, du = pu + pad, qu + pad, su + pad, du + pad
    ps = (pu, su - qu, qu + dl, pl, pl, sl - ql, ql + du, pu)
    qs = (su - pu, qu, qu, pl - dl, sl - pl, ql, ql, pu - du)
    for k in range(CORNERS):
        path[k, X], path[k, Y] = ps[k] / kx, qs[k] / ky
    return pad / kx, pad / ky
