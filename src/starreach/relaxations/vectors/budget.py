"""The logarithms or roots of a frame's band energies, whose errors share the noise's energy.

A band's amplitude is a = ‖z + w‖, with A = ‖z‖. With u the part of w along z and s = ‖w‖²,
a² = A² + 2Au + s and a ≥ A + u. Each function is then linear in u, up to a fixed error and κ·s.
docs/norms.md has the derivation.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.rounding import LIBM, TINY
from starreach.jit.compiler import kernel

BAND = np.dtype(
    [
        ("energy", "f8"),  # A²
        ("excess", "f8"),  # a² ≤ A² + 2Au + s + excess
        ("base", "f8"),  # a ≥ base + u
        ("least", "f8"),  # least ≤ a ≤ most
        ("most", "f8"),
        ("along", "f8"),  # |u| ≤ along
        ("squared", "f8"),  # s ≤ squared
        ("whole", "f8"),  # Σ s / whole ≤ 1, over the bands
        ("own", "f8"),  # the rounding of the model's floor and function, and of ours
        ("slack", "f8"),  # as in a Linearisation
    ]
)
#: The shares of a logarithm's own slope that are tried, besides none.
SLOPES = (1.0, 0.65, 0.35, 0.12)
#: Linear parts add like the sides of a right angle, so they count for this much against an error.
LINEAR_COST = 0.2
#: The largest of n weights is about this times n^¼ times their mean.
PEAK = 1.15
#: The budget's generators are tried at so many levels, each this share of the one before.
LEVELS, FALL = 12, 0.6
#: Errors under this share of the linear parts are not worth a budget's columns.
NEGLIGIBLE = 0.03
#: Each bound is a sum of a few terms, and each term is a few operations and at most one call.
ROUNDING = 8 * LIBM


class Fit(NamedTuple):
    """low − κ·s ≤ f(a²) − 2A·slope·u ≤ high + κ·s."""

    slope: float
    kappa: float
    low: float
    high: float


@kernel
def _root(band: Any, kappa: float) -> Fit:
    """By the tangent at the amplitude that leaves the least fixed error."""
    amplitude = math.sqrt(band.energy)
    at = max(amplitude, min(0.5 / kappa, math.sqrt(max(band.squared - band.energy, 0.0))), 1e-150)
    slope = 0.5 / at
    kappa, share = min(kappa, slope), min(amplitude / at, 1.0)
    high = at / 2 + slope * (band.energy + band.excess) + (slope - kappa) * band.squared
    low = share * band.base + (1 - share) * band.least
    pad = ROUNDING * (high + slope * band.squared + abs(band.base) + band.least + band.along) + TINY
    return Fit(slope, kappa, low - pad, high + pad)


@kernel
def _logarithm(band: Any, kappa: float, share: float) -> Fit:
    """With this share of the slope at the centre. Below, v = u / base."""
    slope, base = share / band.energy, band.base
    tilt, floor = 2 * math.sqrt(band.energy) * slope, 2 * math.log(band.least)
    low, size = floor - tilt * band.along, 0.0
    if base > band.least:
        end = max((base - band.along) * (1 - ROUNDING), band.least)
        left, right, rise = (end - base) / base, band.along / base, 2 - tilt * base
        drop = 2 * math.log(end / base) - tilt * base * left
        # A larger κ would take nothing more off either side.
        kappa = min(kappa, max(slope, (rise * left - drop) / ((base - end) ** 2 + TINY)))
        bend = kappa * base * base
        below = min(drop + bend * left * left, rise * left)
        above = rise * right + min(bend - 1, 0.0) * right * right
        above = max(above, 2 * math.log1p(right) - tilt * base * right)
        low = 2 * math.log(base) + min(below, above, 0.0)
        size = abs(drop) + bend * left * left + right * (2 + (1 + bend) * right)
    else:
        kappa = min(kappa, slope)
    top = slope * (band.energy + band.excess) + max(slope - kappa, 0.0) * band.squared
    size += top + slope * band.squared + abs(math.log(slope)) + abs(floor) + tilt * band.along + 4
    return Fit(slope, kappa, low - ROUNDING * size, top - math.log(slope) - 1 + ROUNDING * size)


@kernel
def _linear(band: Any, fit: Fit) -> float:
    return float(2 * math.sqrt(band.energy) * fit.slope * band.along)


@kernel
def _best(band: Any, level: float, logarithm: bool) -> tuple[Fit, float]:
    """A fit whose generator is at most `level`, and its cost. Intervals stand in for a NaN."""
    ends = (
        (2 * math.log(band.least), 2 * math.log(band.most))
        if logarithm
        else (band.least, band.most)
    )
    pad = ROUNDING * (abs(ends[0]) + abs(ends[1])) + TINY
    best, kappa = Fit(0.0, 0.0, ends[0] - pad, ends[1] + pad), level / band.whole if level else 0.0
    lowest = (best.high - best.low) / 2
    for share in SLOPES:
        fit = _logarithm(band, kappa, share) if logarithm else _root(band, kappa)
        cost = (fit.high - fit.low) / 2 + LINEAR_COST * _linear(band, fit)
        if cost < lowest:
            best, lowest = fit, cost
        if not logarithm or band.squared < 0.1 * band.energy:
            break
    return best, lowest


@kernel
def worst_error(bands: Array, logarithm: bool, fits: Floats) -> float:
    """Fill in a row for each band's fit with no budget. Returns the largest error, or else 0 if a
    budget would not be worth its columns."""
    worst = errors = linear = 0.0
    for j in range(len(bands)):
        fit, _ = _best(bands[j], 0.0, logarithm)
        fits[j, 0], fits[j, 1], fits[j, 2], fits[j, 3] = fit
        error = (fit.high - fit.low) / 2
        worst, errors, linear = max(worst, error), errors + error, linear + _linear(bands[j], fit)
    return worst if errors > NEGLIGIBLE * linear else 0.0


@kernel
def share_errors(bands: Array, logarithm: bool, worst: float, fits: Floats) -> None:
    """Fill in the fits at the level that is likely to cost the next layer least."""
    chosen, lowest = 0.0, math.inf
    for k in range(LEVELS + 1):
        level, total, fourth = 4 * FALL ** (k - 1) if k else 0.0, 0.0, 0.0
        for band in bands:
            fit, cost = _best(band, level * worst, logarithm)
            total, fourth = total + cost, fourth + (fit.kappa * band.whole / worst) ** 4
        total += PEAK * worst * fourth**0.25
        if total < lowest:
            chosen, lowest = level * worst, total
    for j in range(len(bands)):
        fits[j, 0], fits[j, 1], fits[j, 2], fits[j, 3] = _best(bands[j], chosen, logarithm)[0]
