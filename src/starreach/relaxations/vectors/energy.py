"""The band energies of a frame of audio, relaxed as quadratic forms of its samples.

`ir.bands` fuses the window, the DFT, the squares and the filter bank into one such operation. With
z the spectrum at the centre s, E(s + δ) = E(s) + ∇E·δ + ‖Mδ‖², and the last term lies in [0, ρ²].
Norms here are weighted by the band's gains. docs/relaxations.md has the derivation.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Floats
from starreach.base.rounding import TINY, gamma
from starreach.jit.compiler import summing_kernel
from starreach.relaxations.functions import FLOAT32_RANGE
from starreach.relaxations.norms import Norm, diagonal_majorant, length, spectral_norm
from starreach.relaxations.vectors import Linearisation, OperandSet, VectorFunction

#: Where noise may take a band's amplitude under this share, its least value is searched for.
QUIET = 0.4
DESCENT_STEPS = 15


@dataclass(frozen=True, eq=False)
class Bands(VectorFunction):
    """The quadratic forms Eⱼ(x) = Σₖ gain[j, k] · (matrix @ x + offset)ₖ², with gain ≥ 0.

    For every δ, Σₖ gain[j, k] · (matrix @ δ)ₖ² ≤ Σᵢ majorant[j, i] · δᵢ².

    Both matrices are products of the model's own, each entry through at most `roundings`
    operations. With every factor replaced by its magnitude, row k of the affine map would be at
    most row_size[k]·‖x‖₁ + offset_size[k]. No run of steps before the squares, or after
    them, magnifies a value or an underflow by more than `map_growth` or `gain_growth`.
    """

    matrix: Floats
    offset: Floats
    gain: Floats
    majorant: Floats
    row_size: Floats
    offset_size: Floats
    roundings: int
    map_growth: float
    gain_growth: float

    @cached_property
    def magnitudes(self) -> Floats:
        return np.abs(self.matrix)

    @cached_property
    def _stretches(self) -> Floats:
        weighted = [np.sqrt(g[g > 0, None]) * self.matrix[g > 0] for g in self.gain]
        with clock.paused():
            norms = [(length(m.T, 2).max(), spectral_norm(m)) for m in weighted]
        return np.asarray(np.transpose(norms) * (1 + gamma(self.matrix.size)))

    def stretch(self, order: int) -> Floats:
        """Bound ‖Mδ‖ for each band, over the unit ball of the norm of this order."""
        return np.asarray(self._stretches[order - 1])

    @cached_property
    def _pooled(self) -> tuple[Floats, "Bands"]:
        """A size for each band, and the one band that is the sum of them all over their sizes."""
        sizes = self.majorant.sum(axis=1)
        sizes = np.maximum(sizes, 1e-12 * sizes.max())
        gain = (1 / sizes) @ self.gain + TINY
        with clock.paused():
            majorant = diagonal_majorant(np.sqrt(gain)[:, None] * self.matrix)
        return sizes, replace(self, gain=gain[None], majorant=majorant[None])

    def wholes(self, frame: "Frame") -> Floats:
        """Return numbers W with Σⱼ ‖Mⱼδ‖² / Wⱼ ≤ 1, since the bands share the noise's energy."""
        sizes, pooled = self._pooled
        return sizes * _longest(pooled, frame) * (1 + gamma(self.gain.size + self.matrix.size + 64))

    def width(self, terms: int, columns: int) -> int:
        return len(self.gain)

    def linearise(
        self, x: OperandSet, y: OperandSet | None, unit: float, tiny: float
    ) -> Linearisation:
        return energy_relaxation(self, Frame(*x.parted()), unit, tiny)


class Frame(NamedTuple):
    """The frames `middle` + δ, where δ is box noise up to `radius` plus a point of any `ball`."""

    middle: Floats
    radius: Floats
    ball: Norm | None = None

    @property
    def hull(self) -> Floats:
        """An upper bound on each |δ|, but for one rounding."""
        return self.radius + self.ball.radius if self.ball else self.radius

    def support(self, weights: Floats) -> Floats:
        """Bound weights @ δ from above, but for the rounding of a sum."""
        return np.abs(weights) @ self.radius + (self.ball.support(weights) if self.ball else 0.0)


class EnergyTerms(NamedTuple):
    """The parts of the bound, with an entry or a row for each band.

    The model's energy is within `slack` of at_centre + gradient @ δ + ‖Mδ‖².
    """

    at_centre: Floats
    gradient: Floats
    #: Upper bounds on |gradient @ δ| and on ‖Mδ‖².
    linear: Floats
    rho2: Floats
    #: Bounds on the root of the model's energy, and what rounding can add to such a root.
    least: Floats
    most: Floats
    eta: Floats
    #: The part of `eta` that is our own rounding, and not the model's.
    our_eta: Floats
    slack: Floats
    #: The relative error of one of our sums.
    exact: float


class ExecutionError(NamedTuple):
    """How far the model's own steps, and ours in float64, may be from the stored matrices."""

    #: The relative error of one of our sums, and that with the model's added.
    exact: float
    relative: float
    #: The absolute error of each bin, and of an energy.
    spectrum: Floats
    underflow: float


def execution_error(bands: Bands, sizes: Floats, unit: float, tiny: float) -> ExecutionError:
    """Bound the rounding for frames whose samples, on the last axis, are at most `sizes`."""
    bins, samples = bands.matrix.shape
    exact = gamma(bands.roundings + bins + samples + 64)
    relative = exact + 2 * bands.roundings * unit if bands.roundings * unit < 0.05 else np.inf
    size, growth = 1 + sizes.max(), bands.map_growth**2 * bands.gain_growth
    if growth * size**2 * tiny > FLOAT32_RANGE:
        relative = np.inf  # a step inside might overflow float32
    # Underflow in the model's own steps, and in composing them.
    lost = bands.roundings * bins * (tiny + TINY * samples * size**2 * growth)
    total = sizes.sum(axis=-1, keepdims=True) * (1 + exact)
    spectrum = relative * (bands.row_size * total + bands.offset_size) + lost * bands.map_growth
    return ExecutionError(exact, relative, spectrum, lost * bands.gain_growth)


def _least_norm(bands: Bands, band: int, z: Floats, frame: Frame, rounding: float) -> float:
    """Bound ‖z + Mδ‖ from below, by its least component along a short vector y of that form.

    Projected gradient descent finds y. Any y gives a sound bound, so the descent needs no trust.
    """
    bins = np.flatnonzero(bands.gain[band])
    root = np.sqrt(bands.gain[band, bins])
    z, matrix, (_, r, ball) = root * z[bins], root[:, None] * bands.matrix[bins], frame
    curvature = (bands.stretch(2)[band] ** 2 if ball else bands.majorant[band]) + TINY
    point = ahead = np.zeros(len(r))
    for k in range(DESCENT_STEPS):  # accelerated projected gradient
        step = ahead - (z + matrix @ ahead) @ matrix / curvature
        boxed = np.clip(step, -r, r)
        step = boxed + ball.nearest(step - boxed) if ball else boxed
        point, ahead = step, step + k / (k + 3) * (step - point)
    y = z + matrix @ point
    y /= np.abs(y).max()
    error = rounding * (np.abs(y) @ (np.abs(z) + np.abs(matrix) @ frame.hull)) + TINY
    least = (y @ z - frame.support(y @ matrix) - error) / np.linalg.norm(y) * (1 - rounding)
    return float(least) if np.isfinite(least) else 0.0


def _longest(bands: Bands, frame: Frame, swing: Floats | float = np.inf) -> Floats:
    """Return ρ² before rounding. `swing` is any other bound on it for the box noise."""
    r, ball = frame.radius, frame.ball
    boxed = np.minimum(swing, bands.majorant @ (r * r + TINY))
    return (np.sqrt(boxed) + ball.radius * bands.stretch(ball.order)) ** 2 if ball else boxed


@summing_kernel
def _gradient(
    gain: Floats, z: Floats, matrix: Floats, r: Floats, out: Floats, support: Floats
) -> None:
    """Write out = (2·gain·z) @ matrix and support = |out| @ r. A band has few of the bins."""
    for j in range(len(gain)):
        total, boxed = out[j], 0.0
        total[:] = 0.0
        for k in range(len(z)):
            if gain[j, k]:
                weight, row = 2 * gain[j, k] * z[k], matrix[k]
                for i in range(len(row)):
                    total[i] += weight * row[i]
        for i in range(len(r)):
            boxed += abs(total[i]) * r[i]
        support[j] = boxed


@np.errstate(all="ignore")
def energy_terms(
    bands: Bands, frame: Frame, unit: float, tiny: float, *, search: bool = True
) -> EnergyTerms:
    """Work out the parts of the bound on a set of frames.

    Args:
        bands: The quadratic forms.
        frame: The set of frames.
        unit: The model's unit roundoff, or 0 for the reals.
        tiny: What one underflow can lose in the model.
        search: Whether to search for the least amplitude of each quiet band, which a logarithm
            needs.
    """
    gain, (s, r, ball) = bands.gain, frame
    sizes = np.abs(s) + frame.hull
    executed = execution_error(bands, sizes, unit, tiny)
    exact, underflow = executed.exact, executed.underflow
    z, z_radius = bands.matrix @ s + bands.offset, bands.magnitudes @ r
    at_centre, swing = gain @ z**2, gain @ z_radius**2
    rho2 = _longest(bands, frame, swing) * (1 + exact) + underflow
    if ball:
        swing = gain @ (bands.magnitudes @ frame.hull) ** 2
    amplitude, rho = np.sqrt(at_centre), np.sqrt(rho2)

    def drift(error: ExecutionError) -> Floats:
        """What the spectrum's error, the gains' error and the gradient's rounding add to a norm."""
        spectrum = np.sqrt(gain @ error.spectrum**2 + error.underflow) * (1 + exact)
        return np.asarray(spectrum + error.relative * (amplitude + rho) + exact * np.sqrt(swing))

    eta = drift(executed)
    gradient, linear = np.empty((len(gain), len(s))), np.empty(len(gain))
    _gradient(gain, z, bands.matrix, r, gradient, linear)
    linear = (linear + ball.support(gradient) if ball else linear) * (1 + exact)
    # ‖z + Mδ‖ is at least its component along z.
    least = amplitude - np.fmin(rho, linear / (2 * amplitude)) - 2 * eta
    quiet = (least < QUIET * amplitude) & (amplitude > 2 * eta) & search
    for band in np.flatnonzero(quiet).tolist():
        least[band] = max(least[band], _least_norm(bands, band, z, frame, exact) - 2 * eta[band])
    return EnergyTerms(
        at_centre=at_centre,
        gradient=gradient,
        linear=linear,
        rho2=rho2,
        least=np.maximum(least, 0),
        most=np.sqrt(at_centre + linear + rho2) + 2 * eta,
        eta=eta,
        our_eta=drift(execution_error(bands, sizes, 0.0, 0.0)) if unit else eta,
        slack=4 * eta * (amplitude + rho + eta),
        exact=exact,
    )


@np.errstate(all="ignore")
def energy_relaxation(
    bands: Bands, frame: Frame, unit: float = 0.0, tiny: float = 0.0
) -> Linearisation:
    """Relax the energies on a set of frames, as a `Linearisation` with one row."""
    terms = energy_terms(bands, frame, unit, tiny)
    error = terms.slack + terms.exact * (np.abs(terms.gradient) @ np.abs(frame.middle))
    offset = terms.at_centre - terms.gradient @ frame.middle
    low, high = offset - error, offset + terms.rho2 + error
    parts = terms.gradient, low, high, terms.least**2, terms.most**2, terms.slack
    return Linearisation(*(part[None] for part in parts))
