"""The vector functions of attention: a product of two matrices, softmax, and softmax times values.

Softmax is relaxed about the weights at the centre, so that what the scores have in common cancels.
docs/attention.md derives each step.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.rounding import TINY
from starreach.relaxations.functions import ACTIVATION, FLOAT32_RANGE
from starreach.relaxations.vectors import (
    Linearisation,
    OperandSet,
    Primitive,
    VectorFunction,
    about_centre,
    ellipsoids,
    rounding,
)

#: Past this many terms, an ellipsoid around a row would cost too much.
MAX_SHAPE = 512
#: The score that stands for −∞ in a mask. A row with it must have one that is far above it.
MASKED, LEAST_SCORE = -1e30, -1e25
#: A row of scores under this is all masked. In float32 such a mask swallows the scores.
SWALLOWED = -1e5
#: A score this far under another has a weight under 2e-35, which is counted as rounding.
NEGLIGIBLE = 80.0
#: Past this deviation of a score, only ranges are used. Under it, no weight can underflow.
MAX_DEVIATION = 100.0


def _product_error(mass: Floats, terms: int, unit: float, tiny: float) -> Floats:
    """Bound the model's rounding in sums of products whose magnitudes add up to `mass`.

    A runtime may fold a scale into either side, and may add the `terms` in any order.
    """
    if not unit:
        return np.zeros_like(mass)
    relative = 2 * (terms + 32) * unit if terms * unit < 0.05 else np.inf
    return np.where(mass * tiny < FLOAT32_RANGE, relative * mass + 2 * terms * tiny, np.inf)


@dataclass(frozen=True)
class MatrixProduct(Primitive):
    """The product x @ y. If a and b are the deviations from the centres, the remainder is a @ b."""

    def value(self, x: Floats, y: Floats) -> Floats:
        return np.asarray(x @ y)

    def pullback(self, x: Floats, y: Floats, adjoint: Floats) -> tuple[Floats, Floats]:
        return adjoint @ y.mT, x.mT @ adjoint

    def linearise(
        self, x: OperandSet, y: OperandSet | None, unit: float, tiny: float
    ) -> Linearisation:
        assert y is not None
        exact, mass = rounding(x.terms), x.size @ y.size
        error = x.deviation @ y.deviation * (1 + exact)
        if 1 < x.terms <= MAX_SHAPE:
            error = np.fmin(error, ellipsoids.largest_products(x.shapes(), y.transposed().shapes()))
        (a, da), (b, db) = (((v.lower + v.upper) / 2, (v.upper - v.lower) / 2) for v in (x, y))
        middle = a @ b
        half = (
            np.abs(a) @ db + da @ y.size + exact * mass + TINY * (1 + x.size.max() + y.size.max())
        )
        return about_centre(
            x,
            y,
            centre=x.centre @ y.centre,
            gradient=np.broadcast_to(y.centre.T, (len(x.centre), *y.centre.T.shape)),
            mixing=x.centre,
            error=error,
            lower=middle - half,
            upper=middle + half,
            slack=_product_error(mass, x.terms, unit, tiny),
        )


def softmax(x: Floats) -> Floats:
    """Evaluate softmax along the last axis."""
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def _shares(least: Floats, most: Floats) -> tuple[Floats, Floats]:
    """Bound eⱼ / Σₖ eₖ, for each eⱼ in its range. Some eⱼ of each row can reach about 1."""
    exact = rounding(least.shape[1])
    least, most = least * (1 - exact), most * (1 + exact) + TINY
    rivals_least = np.maximum(least.sum(axis=1, keepdims=True) * (1 - exact) - least, 0)
    rivals_most = most.sum(axis=1, keepdims=True) * (1 + exact) - most
    lower = least / (least + rivals_most) * (1 - exact) - TINY
    return np.fmax(lower, 0), np.fmin(most / (most + rivals_least) * (1 + exact), 1)


class _SoftmaxWeights(NamedTuple):
    """The weights π of each row, around the centre's p.

    With δ the scores' deviations and any w that has p·w = 0, π·w is within half·|w| of
    (middle + slopes @ δ)·w. Rounding moves that by at most doubt·|w|. Also lower ≤ π ≤ upper.
    """

    p: Floats
    slopes: Floats
    middle: Floats
    half: Floats
    doubt: Floats
    lower: Floats
    upper: Floats


def _weights(x: OperandSet) -> _SoftmaxWeights:
    """Relax the weights of each row of scores x.

    With p the weights at the centre and δ the deviations, πⱼ = pⱼ·ζ·exp(uⱼ), where uⱼ = δⱼ − p·δ
    and 1/ζ = Σₖ pₖ·exp(uₖ) ≥ 1.
    """
    exact, top = rounding(x.terms), x.upper.max(axis=1, keepdims=True)
    lower, upper = _shares(np.exp(x.lower - top), np.exp(x.upper - top))
    best = x.lower.max(axis=1, keepdims=True)
    live = x.upper - best > -NEGLIGIBLE
    deviation = np.where(live, x.deviation, 0.0)
    p = softmax(np.where(live, x.centre, -np.inf))
    p[deviation.max(axis=1) > MAX_DEVIATION] = np.nan
    centring = (np.eye(x.terms) - p[:, None, :]) * live[:, :, None]
    shift = deviation + (p * deviation).sum(axis=1, keepdims=True)
    r = x.support(centring) + exact * (shift + 1)
    rise, fall, chord = np.expm1(r), np.expm1(-r), np.sinh(r) / r
    # Each exponential is under its chord, and a slope that all share adds p·u = 0.
    common = (p * chord).sum(axis=1, keepdims=True)
    total = (p * (np.cosh(r) + r * np.abs(chord - common))).sum(axis=1, keepdims=True)
    least = 1 / (total + exact * (p * (1 + rise)).sum(axis=1, keepdims=True))
    # ζ·(exp(u) − 1) − slope·u is linear in ζ and convex in u.
    slope, zetas = (1 + least) / 2 * chord, np.array([least, np.ones_like(least)])
    high = np.maximum(zetas * rise - slope * r, zetas * fall + slope * r).max(axis=0)
    turn = np.clip(np.log(slope / zetas), -r, r)
    low = (zetas * np.expm1(turn) - slope * turn).min(axis=0)
    powers = p * np.exp(-r), p * np.exp(r)
    near = _shares(*powers)
    lower = np.fmax(lower, np.maximum(near[0], powers[0] * least) * (1 - 2 * exact) * live)
    upper = np.where(live, np.fmin(upper, np.minimum(near[1], powers[1] * (1 + exact))), upper)
    doubt = exact * (powers[1] * (2 + r + shift) + 1 / x.terms)
    lost = best[:, 0] < SWALLOWED
    p[lost], lower[lost], upper[lost] = np.nan, 0, 1
    hidden = ((x.lower <= MASKED) & (x.upper >= MASKED)).any(axis=1)
    undefined = hidden & (best[:, 0] < LEAST_SCORE)  # the model may divide 0 by 0
    lower[undefined] = upper[undefined] = np.nan
    slopes = (p * slope)[..., None] * centring
    return _SoftmaxWeights(
        p, slopes, p * (low + high) / 2, p * (high - low) / 2, doubt, lower, upper
    )


def _softmax_error(x: OperandSet, unit: float) -> Floats:
    """Bound the model's error in each weight: that of exp, of x − max x and of the sum."""
    return np.full(x.centre.shape, (ACTIVATION + 4) * (x.terms + 5) * unit)


def _mean_of(weights: _SoftmaxWeights, values: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """Relax π @ values for fixed values, as a centre, a gradient, ellipsoids and an error."""
    mean = weights.p @ values
    offsets = values.T - mean[..., None]
    centre = mean + (offsets @ weights.middle[..., None])[..., 0]
    doubt = weights.doubt @ np.abs(values)
    doubt += weights.doubt.sum(axis=1, keepdims=True) * (weights.p @ np.abs(values))
    shapes = ellipsoids.around(offsets * weights.half[:, None])
    return centre, offsets @ weights.slopes, shapes, doubt


def _greatest_mean(weights: _SoftmaxWeights, values: Floats) -> Floats:
    """Bound π @ values from above. As Σπ = 1, it is m + π @ (values − m) for any level m."""
    middle = (weights.lower + weights.upper) / 2
    level = middle @ values / middle.sum(axis=1, keepdims=True)
    gaps = values - level[:, None]
    terms = np.where(gaps > 0, weights.upper[..., None], weights.lower[..., None]) * gaps
    pad = rounding(len(values)) * (np.abs(level) + np.abs(terms).sum(axis=1)) + TINY
    return np.asarray(np.minimum(level + terms.sum(axis=1) + pad, values.max(axis=0)))


@dataclass(frozen=True)
class Softmax(Primitive):
    """The function exp(x) / Σ exp(x) along each row, relaxed as a mean of the unit vectors."""

    has_shapes = True
    codomain = (0.0, 1.0)
    is_distribution = True

    def value(self, x: Floats, y: Floats) -> Floats:
        return softmax(x)

    def pullback(self, x: Floats, y: Floats, adjoint: Floats) -> tuple[Floats, Floats]:
        p = softmax(x)
        return p * (adjoint - (p * adjoint).sum(axis=-1, keepdims=True)), y

    def linearise(
        self, x: OperandSet, y: OperandSet | None, unit: float, tiny: float
    ) -> Linearisation:
        weights = _weights(x)
        centre, gradient, shapes, error = _mean_of(weights, np.eye(x.terms))
        return about_centre(
            x,
            None,
            centre=centre,
            gradient=gradient,
            shapes=shapes,
            error=error,
            lower=weights.lower,
            upper=weights.upper,
            slack=_softmax_error(x, unit),
        )


@dataclass(frozen=True)
class Mixture(VectorFunction):
    """Attention, softmax(x) @ y. Each row of the result is a weighted mean of y's rows."""

    has_shapes = True

    def linearise(
        self, x: OperandSet, y: OperandSet | None, unit: float, tiny: float
    ) -> Linearisation:
        assert y is not None
        weights = _weights(x)
        centre, gradient, shapes, error = _mean_of(weights, y.centre)
        # π @ (y − its centre) is linear but for how far each weight is from its middle.
        middle, half = (weights.lower + weights.upper) / 2, (weights.upper - weights.lower) / 2
        half += rounding(1) * weights.upper
        # A kernel may divide by the sum last, so its partial sums reach Σ|y|.
        spoilt = _softmax_error(x, unit) @ y.size
        mass = np.broadcast_to(2 * y.size.sum(axis=0), spoilt.shape)
        return about_centre(
            x,
            y,
            centre=centre,
            gradient=gradient,
            mixing=middle,
            shapes=ellipsoids.added(shapes, ellipsoids.combined(half, y.shapes())),
            error=error,
            lower=-_greatest_mean(weights, -y.lower),
            upper=_greatest_mean(weights, y.upper),
            slack=spoilt + _product_error(mass, x.terms, unit, tiny),
        )
