"""The band-energy bound. docs/relaxations.md has the derivation.

With z the spectrum at the centre s, E(s + δ) = E(s) + ∇E·δ + ‖Mδ‖², and the last term lies in
[0, ρ²]. Norms here are weighted by the band's gains.
"""

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.rounding import TINY, gamma
from starreach.graph.ops import Bands


class EnergyStrip(NamedTuple):
    """low ≤ E(x) − gradient @ x ≤ high and lower ≤ E(x) ≤ upper, for the model's own E.

    That is within `slack` of the formula with the stored matrices.
    """

    gradient: Floats
    low: Floats
    high: Floats
    lower: Floats
    upper: Floats
    slack: Floats


@np.errstate(all="ignore")
def energy_strip(
    bands: Bands, lower: Floats, upper: Floats, unit: float = 0.0, tiny: float = 0.0
) -> EnergyStrip:
    """Bounds over a box of frames, for a model run with this unit roundoff and underflow."""
    gain, exact = bands.gain, gamma(bands.roundings + sum(bands.matrix.shape) + 64)
    executed = exact + 2 * bands.roundings * unit if bands.roundings * unit < 0.05 else np.inf
    s = lower / 2 + upper / 2
    r = np.maximum(upper - s, s - lower) * (1 + exact)
    z, z_radius = bands.matrix @ s + bands.offset, bands.magnitudes @ r
    z_error = executed * (bands.row_size * (np.abs(s) + r).sum() + bands.offset_size)
    z_error += bands.roundings * (tiny + TINY) * (1 + bands.row_size)
    underflow = (1 + gain.sum(axis=1)) * len(z) * (tiny + TINY)
    at_centre, swing = gain @ z**2, gain @ z_radius**2
    rho2 = np.minimum(swing, bands.majorant @ (r * r + TINY)) * (1 + exact) + underflow
    amplitude, rho = np.sqrt(at_centre), np.sqrt(rho2)
    # What the spectrum's error, the gains' error and the gradient's rounding can add to a norm.
    eta = np.sqrt(gain @ z_error**2 + underflow) * (1 + exact) + executed * (amplitude + rho)
    eta += exact * np.sqrt(swing)
    gradient = (2 * gain * z) @ bands.matrix
    linear = np.abs(gradient) @ r * (1 + exact)
    # ‖z + Mδ‖ is at least its component along z.
    least = amplitude - np.fmin(rho, linear / (2 * amplitude)) - 2 * eta
    most = np.sqrt(at_centre + linear + rho2) + 2 * eta
    slack = 4 * eta * (amplitude + rho + eta)
    error = slack + exact * (np.abs(gradient) @ np.abs(s))
    offset = at_centre - gradient @ s
    low, high = offset - error, offset + rho2 + error
    return EnergyStrip(gradient, low, high, np.maximum(least, 0) ** 2, most**2, slack)
