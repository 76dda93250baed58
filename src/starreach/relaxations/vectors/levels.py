"""A frame's log energies or magnitudes, as one function of its samples. See docs/norms.md."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.rounding import LIBM, TINY, UNIT, gamma
from starreach.jit.compiler import kernel, summing_kernel
from starreach.relaxations.functions import ACTIVATION
from starreach.relaxations.vectors import Linearisation, VectorFunction
from starreach.relaxations.vectors.budget import BAND, share_errors, worst_error
from starreach.relaxations.vectors.energy import Bands, EnergyTerms, Frame, energy_terms
from starreach.relaxations.vectors.spread import Spread

#: Adding the floor is charged as an affine operation is: twice its term and 128 spare roundings.
FLOOR_ROUNDINGS = 264
#: No number here goes through more operations than this on its way to being a bound.
GROW = 1 + gamma(8)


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
    """The floor counts as one more bin, which no noise reaches."""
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
        """Narrow the amplitudes. A range that would be empty keeps a point."""
        for j, lower, upper in self.limits:
            band = bands[j]
            ends = np.array([lower - 2 * band["own"], upper + 2 * band["own"]])
            ends = np.exp(ends / 2) if self.logarithm else ends
            band["least"], band["most"] = ends.clip(band["least"], band["most"])

    @np.errstate(all="ignore")
    def linearise(self, x: Spread, y: Spread | None, unit: float, tiny: float) -> Linearisation:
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
