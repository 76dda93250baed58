"""The logarithms or roots of a frame's band energies, as one function of its samples.

Noise can put its energy into any one band, but not into all at once. So the bands' errors lie in
one 1-ball, the *budget*, which is much smaller than their box.

A band's amplitude is a = ‖z + w‖, where z is its spectrum at the centre, w that of the noise, and A
= ‖z‖. With u the part of w along z and s = ‖w‖², a² = A² + 2Au + s and a ≥ A + u. Each function is
then linear in u, up to a fixed error and κ·s. docs/norms.md has the derivation.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.rounding import LIBM, TINY, UNIT, gamma
from starreach.jit.compiler import kernel, summing_kernel
from starreach.relaxations.functions import ACTIVATION
from starreach.relaxations.vectors import Linearisation, OperandSet, VectorFunction
from starreach.relaxations.vectors.energy import Bands, EnergyTerms, Frame, energy_terms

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

# Tuning values, which cannot affect soundness.
#: The shares of a logarithm's own slope that are tried, besides none.
SLOPES = (1.0, 0.65, 0.35, 0.12)
#: Linear parts add like the sides of a right angle, so they count for this much against an error.
LINEAR_COST = 0.2
#: The largest of n weights is about this times n^¼ times their mean.
PEAK = 1.15
#: The budget's generators are tried at so many levels, each this share of the one before.
TRIED_LEVELS, FALL = 12, 0.6
#: Errors under this share of the linear parts are not worth a budget's columns.
NEGLIGIBLE = 0.03

# Rounding constants, which docs/norms.md counts.
#: Each bound is a sum of a few terms, and each term is a few operations and at most one call.
ROUNDING = 8 * LIBM
#: Adding the floor is charged as an affine operation is: twice its term and 128 spare roundings.
FLOOR_ROUNDINGS = 264
#: No number here goes through more operations than this on its way to being a bound.
GROW = 1 + gamma(8)


class Fit(NamedTuple):
    """A relaxation of one band: low − κ·s ≤ f(a²) − 2A·slope·u ≤ high + κ·s."""

    slope: float
    kappa: float
    low: float
    high: float


@kernel
def _root(band: Any, kappa: float) -> Fit:
    """Relax a band's root, by the tangent at the amplitude that leaves the least fixed error."""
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
    """Relax a band's logarithm, with this share of its slope at the centre. Here v = u / base."""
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
    """Return the half-width of a fit's linear part."""
    return float(2 * math.sqrt(band.energy) * fit.slope * band.along)


@kernel
def _best(band: Any, level: float, logarithm: bool) -> tuple[Fit, float]:
    """Choose a fit whose generator in the budget is at most `level`, and return it with its cost.

    An interval stands in if no fit is better, or if they are NaN.
    """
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
    """Fit each band with no budget, into a row of `fits`.

    Returns:
        The largest error of a band, or 0 if a budget would not be worth its noise symbols.
    """
    worst = errors = linear = 0.0
    for j in range(len(bands)):
        fit, _ = _best(bands[j], 0.0, logarithm)
        fits[j, 0], fits[j, 1], fits[j, 2], fits[j, 3] = fit
        error = (fit.high - fit.low) / 2
        worst, errors, linear = max(worst, error), errors + error, linear + _linear(bands[j], fit)
    return worst if errors > NEGLIGIBLE * linear else 0.0


@kernel
def share_errors(bands: Array, logarithm: bool, worst: float, fits: Floats) -> None:
    """Fit each band again, with the budget that is likely to cost the next layer least."""
    chosen, lowest = 0.0, math.inf
    for k in range(TRIED_LEVELS + 1):
        level, total, fourth = 4 * FALL ** (k - 1) if k else 0.0, 0.0, 0.0
        for band in bands:
            fit, cost = _best(band, level * worst, logarithm)
            total, fourth = total + cost, fourth + (fit.kappa * band.whole / worst) ** 4
        total += PEAK * worst * fourth**0.25
        if total < lowest:
            chosen, lowest = level * worst, total
    for j in range(len(bands)):
        fits[j, 0], fits[j, 1], fits[j, 2], fits[j, 3] = _best(bands[j], chosen, logarithm)[0]


@kernel
def _describe(
    terms: EnergyTerms,
    added: Floats,
    clamp: float,
    logarithm: bool,
    unit: float,
    tiny: float,
    bands: Array,
) -> None:
    """Fill in a BAND record for each band. The added floor counts as a bin that has no noise."""
    for j in range(len(bands)):
        band, eta, energy = bands[j], terms.eta[j], terms.at_centre[j] + added[j]
        lowest, highest = terms.least[j] ** 2 + added[j], terms.most[j] ** 2 + added[j]
        band.energy, band.squared, band.whole = energy, terms.rho2[j], math.inf
        band.excess = terms.slack[j] + terms.exact * energy + max(clamp - lowest / GROW, 0.0)
        band.base = math.sqrt(energy) * (1 - terms.exact) - 2 * eta
        band.least = math.sqrt(np.maximum(lowest, clamp)) / GROW
        band.most = math.sqrt(np.maximum(highest, clamp) + TINY) * GROW
        along = terms.linear[j] / (2 * math.sqrt(energy)) + eta
        band.along = np.fmin(math.sqrt(band.squared), along) * GROW
        if logarithm:
            size = 2 * max(-math.log(band.least), math.log(band.most)) + 1
            floor, drift = 1.0, 2 * math.log1p(2 * eta / band.least)
        else:
            size, floor, drift = band.most, band.most, 2 * eta
        band.own = FLOOR_ROUNDINGS * (unit + UNIT) * floor
        band.own += (3 * ACTIVATION * unit + 4 * LIBM) * size + tiny
        band.slack = band.own + drift * GROW


@summing_kernel
def _scale(row: Floats, slope: float, middle: Floats) -> float:
    """Multiply the row by the slope, and return its product with the frame's middle."""
    total = 0.0
    for i in range(len(row)):
        row[i] *= slope
        total += row[i] * middle[i]
    return total


@kernel
def _conclude(
    terms: EnergyTerms, middle: Floats, bands: Array, fits: Floats, logarithm: bool, out: Floats
) -> None:
    """Scale the gradient. The rows of `out` are low, high, lower, upper and the budget."""
    for j in range(len(bands)):
        band, (slope, kappa, low, high) = bands[j], fits[j]
        offset = _scale(terms.gradient[j], slope, middle)
        # Rounding the gradient moves u by up to our own η. So do scaling it, and the offset's sum.
        error = band.own + 6 * math.sqrt(band.energy) * slope * terms.our_eta[j]
        error += terms.exact * (abs(low) + abs(high)) + TINY
        lower, upper = max(band.least - band.own, 0.0), band.most + band.own
        if logarithm:
            lower, upper = 2 * math.log(band.least) - band.own, 2 * math.log(band.most) + band.own
        out[0, j], out[1, j] = low - error - offset, high + error - offset
        out[2, j], out[3, j], out[4, j] = lower, upper, kappa * band.whole * GROW if kappa else 0.0


@dataclass(frozen=True, eq=False)
class Levels(VectorFunction):
    """The logarithm, or else the root, of max(E + added, clamp), for each band's energy E."""

    has_budget = True
    bands: Bands
    logarithm: bool
    added: Floats | float = 0.0
    clamp: float = 0.0
    #: What a branch assumes of the model's results: a band, and a lower and an upper limit.
    limits: tuple[tuple[int, float, float], ...] = ()

    def width(self, terms: int, columns: int) -> int:
        return len(self.bands.gain)

    @cached_property
    def _added(self) -> Floats:
        return np.zeros(len(self.bands.gain)) + self.added

    def limited(self, result: int, lower: float, upper: float) -> "Levels":
        return replace(self, limits=(*self.limits, (result, lower, upper)))

    def _limit(self, bands: Array) -> None:
        """Narrow the amplitudes to the branch's limits. An empty range keeps a point."""
        for j, lower, upper in self.limits:
            band = bands[j]
            ends = np.array([lower - 2 * band["own"], upper + 2 * band["own"]])
            ends = np.exp(ends / 2) if self.logarithm else ends
            band["least"], band["most"] = ends.clip(band["least"], band["most"])

    @np.errstate(all="ignore")
    def linearise(
        self, x: OperandSet, y: OperandSet | None, unit: float, tiny: float
    ) -> Linearisation:
        frame, count, logarithm = Frame(*x.parted()), len(self._added), self.logarithm
        terms = energy_terms(self.bands, frame, unit, tiny, search=logarithm)
        bands, fits, out = np.empty(count, BAND), np.empty((count, 4)), np.empty((5, count))
        _describe(terms, self._added, self.clamp, logarithm, unit, tiny, bands)
        self._limit(bands)
        if 0 < (worst := worst_error(bands, logarithm, fits)) < math.inf:
            bands["whole"] = self.bands.wholes(frame)
            share_errors(bands, logarithm, worst, fits)
        _conclude(terms, np.ascontiguousarray(frame.middle), bands, fits, logarithm, out)
        low, high, lower, upper, budget = out[:, None]
        linear = Linearisation(terms.gradient[None], low, high, lower, upper, bands["slack"][None])
        return linear._replace(budget=budget) if worst and budget.any() else linear
