"""The probability distribution on a set of inputs, for random draws, shares and probabilities.

Parameters are independent, and each is uniform in the unit that a counterexample shows, so a gain
is uniform in decibels. A level that reaches down to silence has no lowest value in decibels, and is
uniform in amplitude. Each value's box noise is one more parameter. docs/probability.md derives the
bounds on the probability of a box.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.rounding import UNIT, gamma
from starreach.perturbations.inputs import InputSet
from starreach.perturbations.signal import Signal
from starreach.sets.box import Box

#: A normal distribution is cut off at the ends of each range, which lie this many deviations out.
DEVIATIONS = 3.0
#: A parameter's unit must rise or fall strictly over this many points of its range.
_CHECKED_POINTS = 33
#: This many bisections find a parameter's value to the last bit, on a range of up to 120 dB.
_BISECTIONS = 72


class Mass(NamedTuple):
    """A lower and an upper bound on a probability, which differ only by rounding."""

    low: float
    high: float


class Marginal:
    """The distribution of one parameter.

    Args:
        low: The lower end of its range.
        high: The upper end.
        unit: A monotone map to the unit in which it is uniform or normal.
        normal: Whether it is normal.
    """

    def __init__(
        self, low: float, high: float, unit: Callable[[float], float], normal: bool
    ) -> None:
        self.low, self.high, self._unit, self.normal = low, high, unit, normal
        self._start, end = unit(low), unit(high)
        self._span = end - self._start
        # A logarithm near 0 has an absolute error of about one rounding, and not a relative one.
        size = abs(self._start) + abs(end) + (unit is not float)
        #: A bound on the rounding error of `cdf`.
        self._error = 256 * UNIT * (1 + size / abs(self._span)) if self._span else math.inf

    def cdf(self, value: float) -> float:
        """Return the probability that the parameter is under this value."""
        if not self.low < value < self.high:
            return float(value >= self.high)
        share = (self._unit(value) - self._start) / self._span
        if not self.normal:
            return share
        end = DEVIATIONS / math.sqrt(2)
        return 0.5 + math.erf(end * (2 * share - 1)) / (2 * math.erf(end))

    def mass(self, low: float, high: float) -> Mass:
        """Bound the probability that the parameter lies between two values."""
        if low <= self.low and high >= self.high:
            return Mass(1.0, 1.0)
        mass = self.cdf(high) - self.cdf(low)
        return Mass(max(mass - 2 * self._error, 0.0), min(mass + 2 * self._error, 1.0))

    def at(self, share: float) -> float:
        """Return the value that lies this share of the way along the range, in its unit."""
        low, high = self.low, self.high
        if self._unit is float:
            return min(low + share * (high - low), high)
        for _ in range(_BISECTIONS):
            middle = low / 2 + high / 2
            if (self._unit(middle) - self._start) / self._span < share:
                low = middle
            else:
                high = middle
        return high


def _unit(shown: Callable[[float], float], low: float, high: float) -> Callable[[float], float]:
    """Return `shown` if it maps the range to a finite one in order, and else the identity."""
    if shown is float:
        return float
    steps = np.array([shown(value) for value in np.linspace(low, high, _CHECKED_POINTS).tolist()])
    is_monotone = np.isfinite(steps).all() and abs(np.sign(np.diff(steps)).mean()) == 1
    return shown if is_monotone else float


def _shares(rng: np.random.Generator, shape: tuple[int, ...], normal: bool) -> Floats:
    """Draw positions in [0, 1] along a range."""
    if not normal:
        return rng.random(shape)
    z = rng.normal(size=shape)
    while (outside := np.abs(z) > DEVIATIONS).any():
        z[outside] = rng.normal(size=int(outside.sum()))
    return 0.5 + z / (2 * DEVIATIONS)


class Distribution:
    """The distribution on one member of a perturbation's union.

    Args:
        member: The set, which knows its parameters' units.
        inputs: The same set, as the engines take it.
        normal: Whether parameters are normal in place of uniform. A phase has no ends, and so is
            always uniform.

    Example:
        >>> from starreach import Gain, Sample
        >>> (member,) = Gain(20).signals(Sample(np.array([0.01, -0.01])))
        >>> quieter = Box(np.array([0.1]), np.array([1.0]))
        >>> from starreach.perturbations.conversion import input_set
        >>> round(Distribution(member, input_set(member)).mass(quieter).low, 9)
        0.5
    """

    def __init__(self, member: Signal, inputs: InputSet, normal: bool = False) -> None:
        self._member, self.inputs, self._normal = member, inputs, normal

    @cached_property
    def marginals(self) -> list[Marginal]:
        box, phases = self.inputs.parameters, {phase for _, phase in self.inputs.phasors}
        ranges = zip(self._member.parameters, box.lower.tolist(), box.upper.tolist(), strict=False)
        return [
            Marginal(low, high, _unit(p.shown, low, high), self._normal and i not in phases)
            for i, (p, low, high) in enumerate(ranges)
        ]

    @property
    def has_box_noise(self) -> bool:
        """Whether the set's offset is noise that takes every value in its box, independently."""
        member = self._member
        return member.is_box or (bool(member.sources) and member.exact and not member.ball)

    @property
    def undefined(self) -> str:
        """Why the set has no distribution, or nothing if it has one."""
        if self.inputs.limits is not None:
            return "its parameters are tied by constraints"
        if self.inputs.ball is not None:
            return "its noise lies in a ball, so its values are not independent"
        if self._member.sources and not self.has_box_noise:
            return "its noise is scaled, filtered or clipped after it is added"
        return ""

    def mass(self, theta: Box, delta: Box | None = None) -> Mass:
        """Bound the probability of a part of the set.

        The upper bound holds whatever distribution `undefined` noise has.

        Args:
            theta: The ranges of the parameters.
            delta: The ranges of the offset, flat, if it is not whole.
        """
        if self.inputs.limits is not None:
            return Mass(0.0, 1.0)
        ranges = zip(self.marginals, theta.lower.tolist(), theta.upper.tolist(), strict=True)
        factors = [marginal.mass(low, high) for marginal, low, high in ranges]
        if delta is not None:
            lower, upper = self.inputs.offset.lower.ravel(), self.inputs.offset.upper.ravel()
            for i in np.flatnonzero((delta.lower > lower) | (delta.upper < upper)).tolist():
                noise = Marginal(float(lower[i]), float(upper[i]), float, self._normal)
                mass = noise.mass(float(delta.lower[i]), float(delta.upper[i]))
                factors.append(mass if self.has_box_noise else Mass(0.0, 1.0))
        rounding = gamma(len(factors) + 2)
        low, high = (math.prod(factor[end] for factor in factors) for end in (0, 1))
        return Mass(low * (1 - rounding), min(high * (1 + rounding), 1.0))

    def draw(self, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Draw the parameters θ and the offset δ. They may break an input constraint."""
        theta = [each.at(float(_shares(rng, (1,), each.normal)[0])) for each in self.marginals]
        return np.array(theta), self._offset(lambda shape: _shares(rng, shape, self._normal))

    @property
    def corner_count(self) -> float:
        """How many different points `corner` gives."""
        is_finite = not (self.inputs.phasors or self._has_offset)
        return 2.0 ** min(len(self.marginals), 64) if is_finite else math.inf

    def corner(self, rng: np.random.Generator, number: int) -> tuple[Floats, Floats]:
        """Return θ and δ at a corner of their ranges, where failures are most often found.

        The first few parameters go through their ends in turn, from the upper ones, as `number`
        counts up. A phase takes any value, and its amplitude the highest.
        """
        box, phasors = self.inputs.parameters, self.inputs.phasors
        upper = rng.random(len(box.lower)) < 0.5
        counted = [i for i in range(len(upper)) if all(i not in pair for pair in phasors)][:4]
        upper[counted] = ~number >> np.arange(len(counted)) & 1
        theta = np.where(upper, box.upper, box.lower)
        for amplitude, phase in phasors:
            theta[[amplitude, phase]] = box.upper[amplitude], self.marginals[phase].at(rng.random())
        return theta, self._offset(lambda shape: rng.random(shape).round())

    @cached_property
    def _has_offset(self) -> bool:
        return bool((self.inputs.offset.lower < self.inputs.offset.upper).any())

    def _offset(self, shares: Callable[[tuple[int, ...]], Floats]) -> Floats:
        box = self.inputs.offset
        if not self._has_offset:
            return box.lower
        share = shares(box.lower.shape)
        return box.lower * (1 - share) + box.upper * share
