"""A frame's log energies or magnitudes, as one function of its samples. See docs/norms.md."""

import math
from dataclasses import dataclass

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.rounding import LIBM, TINY, UNIT, gamma
from starreach.relaxations.functions import ACTIVATION
from starreach.relaxations.vectors import Linearisation, VectorFunction
from starreach.relaxations.vectors.budget import BAND, share_errors, worst_error
from starreach.relaxations.vectors.energy import Bands, Frame, energy_terms
from starreach.relaxations.vectors.spread import Spread

#: Adding the floor is charged as an affine operation is: twice its term and 128 spare roundings.
FLOOR_ROUNDINGS = 264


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

    def _of(self, amplitude: Floats) -> Floats:
        return 2 * np.log(amplitude) if self.logarithm else amplitude

    def _own_error(self, least: Floats, most: Floats, unit: float, tiny: float) -> Floats:
        """Of the model's floor and function, and of ours at the ends of this range."""
        size = np.maximum(-self._of(least), self._of(most)) + self.logarithm
        floor = FLOOR_ROUNDINGS * (unit + UNIT) * (1.0 if self.logarithm else size)
        return np.asarray(floor + (3 * ACTIVATION * unit + 4 * LIBM) * size + tiny)

    def _limit(self, least: Floats, most: Floats, own: Floats) -> None:
        """Narrow the amplitudes. A range that would be empty keeps a point."""
        for j, lower, upper in self.limits:
            ends = np.array([lower - 2 * own[j], upper + 2 * own[j]])
            least[j], most[j] = np.clip(
                np.exp(ends / 2) if self.logarithm else ends, least[j], most[j]
            )

    @np.errstate(all="ignore")
    def linearise(self, x: Spread, y: Spread | None, unit: float, tiny: float) -> Linearisation:
        frame = Frame(*x.parted())
        terms = energy_terms(self.bands, frame, unit, tiny, search=self.logarithm)
        eta, exact, grow = terms.eta, terms.exact, 1 + gamma(8)
        lowest, highest = terms.least**2 + self.added, terms.most**2 + self.added
        band = np.empty(len(eta), BAND)
        band["energy"] = energy = terms.at_centre + self.added
        band["excess"] = terms.slack + exact * energy + np.maximum(self.clamp - lowest / grow, 0.0)
        band["base"] = (amplitude := np.sqrt(energy)) * (1 - exact) - 2 * eta
        least = np.sqrt(np.maximum(lowest, self.clamp)) / grow
        most = np.sqrt(np.maximum(highest, self.clamp) + TINY) * grow
        own = self._own_error(least, most, unit, tiny)
        drift = 2 * np.log1p(2 * eta / least) if self.logarithm else 2 * eta
        self._limit(least, most, own)
        band["least"], band["most"] = least, most
        band["along"] = np.fmin(np.sqrt(terms.rho2), terms.linear / (2 * amplitude) + eta) * grow
        band["squared"], band["whole"] = terms.rho2, math.inf
        fits = np.empty((len(band), 4))
        shared = 0 < (worst := worst_error(band, self.logarithm, fits)) < math.inf
        if shared:
            band["whole"] = self.bands.wholes(frame)
            share_errors(band, self.logarithm, worst, fits)
        slope, kappa, low, high = fits.T
        gradient, lower, upper = slope[:, None] * terms.gradient, self._of(least), self._of(most)
        # The gradient's own rounding moves u by up to η.
        error = own + 2 * amplitude * slope * eta * grow
        error += (
            exact
            * (np.abs(gradient) @ (np.abs(frame.middle) + frame.hull) + np.abs(low) + np.abs(high))
            + TINY
        )
        offset = gradient @ frame.middle
        return Linearisation(
            gradient[None],
            (low - error - offset)[None],
            (high + error - offset)[None],
            (lower - own if self.logarithm else np.maximum(lower - own, 0.0))[None],
            (upper + own)[None],
            (own + drift * grow)[None],
            budget=(kappa * band["whole"] * grow)[None] if shared and kappa.any() else None,
        )
