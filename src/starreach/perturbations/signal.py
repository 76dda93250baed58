"""A sample part of the way through a chain of perturbations, and the parameters that it has.

A `Signal` stands for the arrays  Σₘ m(θ)·terms[m] − excess + n + b + e.  Each monomial m is a
product of parameters θ, and the empty product is 1. The excess is what saturation has cut off. The
box noise n lies between `low` and `high`, b lies in `ball`, and |e| ≤ `error` is the rounding so
far. Every operation returns a signal that holds each exact result.

Noise and excess are only enclosed once they have been scaled or filtered. So a signal also keeps
`value`, which repeats the operations on numbers and gives the true points that counterexamples
need. `conversion.input_set` hands the finished set to the engines.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.errors import InputError, UnsupportedError
from starreach.base.rounding import UNIT, down, gamma, up
from starreach.perturbations.description import in_decibels, number_text
from starreach.perturbations.polynomials import (
    magnitude,
    monomial_size,
    passes,
    polynomial_bounds,
    product_bounds,
    sum_up,
)
from starreach.relaxations.norms import Norm
from starreach.sets.box import Box

#: The limits on a signal's monomials, and on the values in all of their terms.
MOST_TERMS, MOST_VALUES = 10_000, 50_000_000
#: A filter's error relative to the input's 2-norm, up to FFT_STEPS steps. Past that it grows in
#: proportion. docs/rounding.md has the count.
FFT_ERROR, FFT_STEPS = 2.0**20 * UNIT, 2**13
#: An error under this share of a signal's peak is rounding, which leaves a point a point.
POINT_ERROR = 2.0**-40
#: A counterexample's description names at most this many parameters.
MOST_WORDS = 16

#: A number for each parameter. Each source of box noise has its share of the way from low to high,
#: and each source of noise in a ball its point of the unit ball.
Values: TypeAlias = Mapping[Any, Any]
Monomial: TypeAlias = tuple["Parameter", ...]


@dataclass(frozen=True, eq=False)
class Parameter:
    """Any one number from `low` to `high`. It multiplies a signal or an array.

    In a counterexample it reads as its name, `shown(value)` and its unit. A parameter that spans
    decades states a `knee`. Branch and bound then divides its range on a scale that is linear up
    to that magnitude and logarithmic beyond it. The knee affects only how fast a proof is found.

    Example:
        >>> Parameter("gain", 0.5, 2, unit="dB", shown=in_decibels).text(0.55)
        'gain -5.19 dB'
    """

    name: str
    low: float
    high: float
    unit: str = field(default="", kw_only=True)
    shown: Callable[[float], float] = field(default=float, kw_only=True)
    knee: float = field(default=math.inf, kw_only=True)
    #: Parameters are listed in the order in which they were made.
    serial: int = field(default_factory=count().__next__, init=False, repr=False)

    __array_ufunc__ = None  # This makes numpy leave `array * parameter` to `__rmul__`.

    def __post_init__(self) -> None:
        if not -math.inf < self.low <= self.high < math.inf:
            raise InputError(f"the range of {self.name} is {self.low:g} to {self.high:g}")
        if not self.knee > 0:
            raise InputError(f"the knee of {self.name} must be above 0, not {self.knee:g}")

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    def text(self, value: float) -> str:
        if math.isinf(shown := self.shown(value)):
            return f"no {self.name}"
        # Decibels lose the sign of a factor.
        sign = "inverted" if value < 0 and self.shown is in_decibels else ""
        unit = self.unit if self.unit in ("", "%") else f" {self.unit}"
        return f"{self.name} {number_text(shown)}{unit} {sign}".rstrip()

    def words(self, values: Values) -> str:
        return self.text(values[self])

    def __mul__(self, other: ArrayLike | Signal) -> Signal:
        return Signal.of(other).times(self)

    __rmul__ = __mul__


@dataclass(frozen=True, eq=False)
class Phasor:
    """An amplitude a and any phase φ. A signal's terms are multiples of a·cos φ and a·sin φ."""

    name: str
    amplitude: Parameter
    phase: Parameter
    cos: Parameter
    sin: Parameter

    @classmethod
    def up_to(cls, name: str, most: float, knee: float = math.inf) -> Phasor:
        return cls(
            name,
            Parameter(name, 0.0, most, unit="dB", shown=in_decibels, knee=knee),
            Parameter(f"{name} phase", 0, float(up(math.tau)), unit="degrees", shown=math.degrees),
            *(Parameter(f"{name}, a·{part} φ", -most, most) for part in ("cos", "sin")),
        )

    def words(self, values: Values) -> str:
        level, phase = self.amplitude.words(values), round(math.degrees(values[self.phase])) % 360
        return f"{level} at a phase of {phase} degrees" if values[self.amplitude] else level


@dataclass(frozen=True, eq=False)
class Label:
    """Something done to a signal that leaves no parameter open, such as a shift or box noise."""

    name: str

    def words(self, values: Values) -> str:
        return self.name


class BallNoise(Label):
    """A source of noise in a ball. Its value is a point of the unit ball."""


def fft_length(steps: int, taps: int) -> int:
    """Returns the least power of two at which a circular convolution is the linear one."""
    return 1 << (steps + taps - 2).bit_length()


def filter_error(factors: Array, steps: int) -> float:
    """Bounds the 2-norm of a filter's rounding error, as a multiple of that of its input."""
    return FFT_ERROR * max(steps / FFT_STEPS, 1) * float(np.abs(factors).max())


def _padded(error: Floats) -> Floats:
    """Widens an error bound by the rounding of the few operations that computed it."""
    return error * (1 + gamma(16))


@dataclass(frozen=True, eq=False)
class Signal:
    """An array with open parameters and box noise, for a `Perturbation` to work on.

    Signals add and subtract, and multiply by arrays and by a `Parameter`. Every array below has
    the sample's shape.

    Attributes:
        terms: For each monomial, the array that it multiplies.
        low: The lower end of the box noise.
        high: Its upper end.
        error: A bound on the rounding so far.
        value: Gives the true point for a value of each parameter and source of noise.
        causes: What has been done so far, in order.
        sources: For each source of noise, the flat position in it that most shapes each value.
        exact: Whether every noise from `low` to `high` can occur.
        limits: Rows (weights, bound), each of which says Σ weight·parameter ≤ bound.
        given: The set itself, if it was given as a box. No rounding then widens it.
        window: The part of the parameters' ranges that is still in question after
            `containment.beyond`.
        ball: The ball around any noise that shares a norm over the whole array.
        saturation: If a value can reach full scale, that level and the terms u as they were when
            they saturated. The excess is u − clip(u, −level, level).
        peak: No magnitude is above this, where saturation was the last thing done.

    Example:
        >>> gain = Parameter("gain", 0.5, 2)
        >>> box = (gain * Signal.of([1.0, -2.0]) + 1).box()
        >>> box.lower.round(9).tolist(), box.upper.round(9).tolist()
        ([1.5, -3.0], [3.0, 0.0])
    """

    terms: Mapping[Monomial, Floats]
    low: Floats
    high: Floats
    error: Floats
    value: Callable[[Values], Floats]
    causes: tuple[Parameter | Phasor | Label, ...] = ()
    sources: Mapping[Label, Ints] = field(default_factory=dict)
    exact: bool = True
    limits: tuple[tuple[Mapping[Parameter, float], float], ...] = ()
    given: Box | None = None
    window: Box | None = None
    ball: Norm | None = None
    saturation: tuple[float, Mapping[Monomial, Floats]] | None = None
    peak: float = math.inf

    __array_ufunc__ = None  # This makes numpy leave `array * signal` to `__rmul__`.

    @classmethod
    def of(cls, values: ArrayLike | Signal | Parameter, error: ArrayLike = 0.0) -> Signal:
        """Makes a signal of a fixed array, which is within `error` of the one that is meant."""
        if isinstance(values, Signal):
            return values
        if isinstance(values, Parameter):
            return cls.of(1.0).times(values)
        array = np.asarray(values, np.float64)
        zero = np.broadcast_to(0.0, array.shape)
        bound = np.broadcast_to(np.abs(np.asarray(error, np.float64)), array.shape)
        return cls({(): array}, zero, zero, bound, lambda _: array)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @cached_property
    def parameters(self) -> list[Parameter]:
        """The open parameters, in the order of θ. A phasor has its amplitude and its phase."""
        polar = {p.cos: p.amplitude for p in self.phasors}
        polar |= {p.sin: p.phase for p in self.phasors}
        return [polar.get(factor, factor) for factor in self.factors]

    @cached_property
    def factors(self) -> list[Parameter]:
        """What the monomials are products of, in the order of `parameters`."""
        found = self._paired | {cause for cause in self.causes if isinstance(cause, Parameter)}
        return sorted(found, key=lambda parameter: parameter.serial)

    @property
    def phasors(self) -> list[Phasor]:
        return [cause for cause in self.causes if isinstance(cause, Phasor)]

    @property
    def _paired(self) -> set[Parameter]:
        return {part for phasor in self.phasors for part in (phasor.cos, phasor.sin)}

    def values_at(self, theta: ArrayLike) -> dict[Any, Any]:
        """Returns the value of each parameter and of each factor at θ."""
        values = dict(zip(self.parameters, np.asarray(theta), strict=True))
        for each in self.phasors:
            size, angle = values[each.amplitude], values[each.phase]
            values |= {each.cos: size * math.cos(angle), each.sin: size * math.sin(angle)}
        return values

    @property
    def outline(self) -> list[str]:
        """The names of its causes, which do not depend on ε."""
        return [cause.name for cause in self.causes]

    @property
    def labels(self) -> list[str]:
        """What sets it apart from the other members of a union."""
        return [c.name for c in self.causes if isinstance(c, Label) and c not in self.sources]

    @property
    def _has_noise(self) -> bool:
        return bool(self.sources) or not self.exact

    def _with(self, peak: float = math.inf, **changes: Any) -> Signal:
        return replace(self, given=None, peak=peak, **changes)

    def _stretched(self, factor: float) -> Norm | None:
        return self.ball and self.ball.times(factor)

    def plus(self, others: Iterable[ArrayLike | Signal]) -> Signal:
        """Adds all the others to this signal. Arrays broadcast to its shape."""
        terms, low, high, error = dict(self.terms), self.low, self.high, self.error
        causes, sources, limits = list(self.causes), dict(self.sources), list(self.limits)
        exact, summands, ball = self.exact, [self.value], self.ball
        for other in (Signal.of(each)._enclosed() for each in others):
            _check_broadcast(other.shape, self.shape)
            if other._has_noise and other.shape != self.shape:
                raise InputError("a signal with noise must have the sample's shape")
            for monomial, term in other.terms.items():
                total = np.broadcast_to(term, self.shape)
                if (first := terms.get(monomial)) is not None:
                    total = first + term
                    rounded = (first != 0) & (term != 0)
                    error = error + UNIT * monomial_size(monomial) * np.abs(total) * rounded
                terms[monomial] = total
            if len(terms) > MOST_TERMS or len(terms) * low.size > MOST_VALUES:
                raise UnsupportedError(
                    f"the set has too many combinations of parameters: the limit is "
                    f"{MOST_TERMS:,}, and {MOST_VALUES:,} values in all"
                )
            low, high, error = (
                -sum_up(-low, -other.low),
                sum_up(high, other.high),
                error + other.error,
            )
            exact &= other.exact and not sources.keys() & other.sources.keys()
            exact &= not (ball and other.ball)
            ball = ball.plus(other.ball) if ball and other.ball else ball or other.ball
            sources = {**other.sources, **sources}
            causes += other.causes
            limits += other.limits
            summands.append(other.value)
        return Signal(
            terms,
            low,
            high,
            error * (1 + gamma(len(summands) * len(terms))),
            lambda values: sum((part(values) for part in summands), np.zeros(low.shape)),
            tuple(dict.fromkeys(causes)),
            sources,
            exact,
            tuple({id(row): row for row in limits}.values()),
            ball=ball,
            saturation=self.saturation,
        )

    def __add__(self, other: ArrayLike | Signal) -> Signal:
        return self.plus([other])

    def __sub__(self, other: ArrayLike | Signal) -> Signal:
        return self + -Signal.of(other)

    def __rsub__(self, other: ArrayLike) -> Signal:
        return -self + other

    def __neg__(self) -> Signal:
        return self * -1.0

    def __mul__(self, weight: ArrayLike | Parameter) -> Signal:
        if isinstance(weight, Parameter):
            return self.times(weight)
        if isinstance(weight, Signal):
            raise InputError("two signals cannot be multiplied; use a Parameter or an array")
        if self.saturation:
            return self._enclosed() * weight
        w = np.asarray(weight, np.float64)
        _check_broadcast(w.shape, self.shape)
        rounding = UNIT * magnitude(self.terms) * ((w != 0) & (np.abs(w) != 1))
        low, high = (
            product_bounds(self.low, self.high, w) if self._has_noise else (self.low, self.high)
        )
        return self._with(
            terms={m: scaled for m, term in self.terms.items() if (scaled := term * w).any()},
            low=low,
            high=high,
            error=_padded((self.error + rounding) * np.abs(w)),
            value=lambda values: self.value(values) * w,
            ball=self._stretched(np.abs(w).max()),
            exact=self.exact and not self.ball,
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def times(self, factor: Parameter) -> Signal:
        """Multiplies by a parameter."""
        if self.saturation:
            return self._enclosed().times(factor)
        if factor.low == factor.high:
            return (self * factor.low).labelled(factor.text(factor.low))
        low, high = self.low, self.high
        if self._has_noise:
            low, high = product_bounds(low, high, factor.low, factor.high)
        return self._with(
            terms={
                tuple(sorted((*monomial, factor), key=lambda p: p.serial)): term
                for monomial, term in self.terms.items()
            },
            low=low,
            high=high,
            error=_padded(self.error * factor.size) if self.error.any() else self.error,
            value=lambda values: self.value(values) * values[factor],
            causes=tuple(dict.fromkeys((*self.causes, factor))),
            exact=not self._has_noise,
            ball=self._stretched(factor.size),
        )

    def take(self, steps: ArrayLike) -> Signal:
        """Moves steps: step t becomes the old step `steps[t]`, or 0 if there is no such step."""
        at = np.asarray(steps)
        if at.shape != self.shape[:1] or at.dtype.kind not in "iu":
            raise InputError(f"take needs a whole number for each of the {self.shape[0]} steps")
        inside = (at >= 0) & (at < len(at))

        def moved(array: Array, fill: float = 0.0) -> Array:
            result = np.full(self.shape, fill, array.dtype)
            result[inside] = array[at[inside]]
            return result

        repeats = bool(self.sources) and len(np.unique(at[inside])) < inside.sum()
        copies = float(np.bincount(at[inside].astype(np.int64), minlength=1).max())
        level, before = self.saturation or (math.inf, {})
        return self._with(
            terms={monomial: moved(term) for monomial, term in self.terms.items()},
            saturation=self.saturation and (level, {m: moved(u) for m, u in before.items()}),
            peak=self.peak,
            low=moved(self.low),
            high=moved(self.high),
            error=moved(self.error),
            value=lambda values: moved(self.value(values)),
            sources={source: moved(where, -1) for source, where in self.sources.items()},
            exact=self.exact and not (repeats or self.ball),
            ball=self.ball and self.ball.times(copies ** (1 / self.ball.order)),
        )

    def cropped(self, steps: slice) -> Signal:
        """Returns the set of these steps alone. Noise in a ball may put all its norm in them."""
        shape, (level, before) = self.low[steps].shape, self.saturation or (math.inf, {})

        def value(values: Values) -> Floats:
            wide = dict(values)
            for source, where in self.sources.items():
                wide[source] = np.full(self.shape, 0.0 if isinstance(source, BallNoise) else 0.5)
                read = where[steps] >= 0
                wide[source].ravel()[where[steps][read]] = values[source][read]
            return self.value(wide)[steps]

        return replace(
            self,
            terms={monomial: term[steps] for monomial, term in self.terms.items()},
            saturation=self.saturation and (level, {m: u[steps] for m, u in before.items()}),
            low=self.low[steps],
            high=self.high[steps],
            error=self.error[steps],
            value=value,
            sources=dict.fromkeys(self.sources, np.arange(math.prod(shape)).reshape(shape)),
            given=self.given and Box(self.given.lower[steps], self.given.upper[steps]),
        )

    def filter(self, response: ArrayLike) -> Signal:
        """Multiplies bin k of the DFT over all steps, as `numpy.fft.rfft` counts, by a factor.

        Args:
            response: The real or complex factors, [steps // 2 + 1].
        """
        if self.saturation:
            return self._enclosed().filter(response)
        steps, factors = self.shape[0], np.asarray(response)
        if factors.shape != (steps // 2 + 1,):
            raise InputError(f"filter needs a factor for each of the {steps // 2 + 1} bins")
        factors = factors.astype(np.result_type(factors, np.float64))  # numpy's FFT keeps float32
        return self._filtered(factors, steps)

    def convolved(self, response: Floats) -> Signal:
        """Convolves with an impulse response along time, and cuts the result to the same length."""
        response = response[: self.shape[0]]
        length = fft_length(self.shape[0], len(response))
        return self._enclosed()._filtered(np.fft.rfft(response, length), length)

    def _filtered(self, factors: Array, steps: int) -> Signal:
        """Multiplies the DFT over this many steps by the factors. Zeros fill the signal up."""
        column = factors.reshape(-1, *[1] * (len(self.shape) - 1))

        def filtered(array: Floats) -> Floats:
            spectrum = np.fft.rfft(array, steps, axis=0) * column
            return np.fft.irfft(spectrum, steps, axis=0)[: len(array)]

        slack = filter_error(factors, steps)
        # No value grows by more than the 1-norm of the impulse response.
        growth = (np.abs(np.fft.irfft(factors, steps)).sum() + steps * slack) * (1 + gamma(steps))
        noise = np.zeros(self.shape) + growth * np.maximum(-self.low, self.high).max(axis=0)
        rounding = slack * sum(
            monomial_size(m) * np.linalg.norm(t, axis=0) for m, t in self.terms.items()
        )
        return self._with(
            terms={monomial: filtered(term) for monomial, term in self.terms.items()},
            low=-noise,
            high=noise,
            error=_padded(np.zeros(self.shape) + growth * self.error.max(axis=0) + rounding),
            value=lambda values: filtered(self.value(values)),
            # By Parseval. No factor bounds the growth of a 1-norm.
            ball=self.ball and Norm(2, self.ball.radius).times(np.abs(factors).max()),
            exact=not self._has_noise,
        )

    def noisy(
        self,
        low: ArrayLike,
        high: ArrayLike,
        *,
        name: str = "noise",
        clip: tuple[float, float] | None = None,
    ) -> Signal:
        """Adds noise of its own to each value.

        Args:
            low: The least noise, which broadcasts against the signal.
            high: The most.
            name: What a counterexample calls the noise.
            clip: Limits past which the noise takes no value outwards.
        """
        source, floor, ceiling = Label(name), *(clip or (-math.inf, math.inf))
        least, most = (np.zeros(self.shape) + np.asarray(end, np.float64) for end in (low, high))
        if not (least <= most).all():
            raise InputError("noisy needs numbers with low ≤ high")
        exact = self.exact
        if clip is not None:
            hull = self.box()
            exact &= bool(
                (hull.lower + least >= floor).all() & (hull.upper + most <= ceiling).all()
            )
            least = np.maximum(least, np.minimum(down(floor - hull.upper), 0.0))
            most = np.minimum(most, np.maximum(up(ceiling - hull.lower), 0.0))

        def value(values: Values) -> Floats:
            y = self.value(values)
            z = y + least + values[source] * (most - least)
            return np.asarray(np.clip(z, np.minimum(floor, y), np.maximum(ceiling, y)))

        return self._with(
            low=-sum_up(-self.low, -least),
            high=sum_up(self.high, most),
            value=value,
            causes=(*self.causes, source),
            sources={**self.sources, source: np.arange(least.size).reshape(self.shape)},
            exact=exact,
        )

    def within(self, norm: Norm, *, name: str = "noise") -> Signal:
        """Adds any noise in this ball."""
        source, zero = BallNoise(name), np.zeros(self.shape)

        def value(values: Values) -> Floats:
            return norm.nearest(norm.radius * values[source].ravel()).reshape(self.shape)

        where: dict[Label, Ints] = {source: np.arange(zero.size).reshape(self.shape)}
        ball = norm if norm.radius else None
        return self + Signal({}, zero, zero, zero, value, (source,), where, ball=ball)

    def saturated(self, level: float) -> Signal:
        """Clips each value to ±level. A signal that cannot reach it is returned as it is.

        Clipping is monotone with a slope of at most 1. So for the polynomial u and any noise or
        rounding n, clip(u + n) = clip(u) + λ·n, with each λ in [0, 1]. The polynomial saturates
        exactly, and a box or a ball that holds n and 0 also holds λ·n.
        """
        if math.isinf(level) or not (past := passes(level, self.box())).any():
            return self
        signal = self._enclosed()
        terms, zero = signal.terms, np.zeros(self.shape)
        if not any(terms):  # There is no monomial but the empty one.
            terms = {m: term.clip(-level, level) for m, term in terms.items()}
        noisy = bool(signal.ball or signal.low[past].any() or signal.high[past].any())
        return signal._with(
            terms=terms,
            low=np.where(past, np.minimum(signal.low, 0), signal.low),
            high=np.where(past, np.maximum(signal.high, 0), signal.high),
            value=lambda values: signal.value(values).clip(-level, level),
            exact=signal.exact and not noisy,
            saturation=(level, terms)
            if passes(level, polynomial_bounds(terms, zero, zero)).any()
            else None,
            peak=level,
        )

    def _enclosed(self) -> Signal:
        """Turns any excess into box noise, for the operations that cannot keep it exactly."""
        if self.saturation is None:
            return self
        (level, before), zero = self.saturation, np.zeros(self.shape)
        reach = polynomial_bounds(before, zero, zero)
        over, under = (np.where(u > level, up(u - level), 0) for u in (reach.upper, -reach.lower))
        low, high = -sum_up(-self.low, over), sum_up(self.high, under)
        return self._with(low=low, high=high, exact=False, saturation=None)

    def labelled(self, text: str) -> Signal:
        """Returns the same set, with more words for its counterexamples."""
        return replace(self, causes=(*self.causes, Label(text)))

    def words(self, theta: ArrayLike = ()) -> str:
        """Says what the θ of its `InputSet` does, as in "gain -5.2 dB"."""
        values, paired = self.values_at(theta), self._paired
        phrases = [cause.words(values) for cause in self.causes if cause not in paired]
        if len(phrases) > MOST_WORDS:
            phrases[MOST_WORDS:] = [f"and {len(phrases) - MOST_WORDS} more"]
        return ", ".join(phrases)

    def box(self) -> Box:
        """Returns a box around the set."""
        return self.given or self._hull

    @cached_property
    def _hull(self) -> Box:
        rest, low, high = self, self.low, self.high
        if self.saturation:
            # The set is clip(u), plus whatever has been added to u since.
            (level, before), zero = self.saturation, np.zeros(self.shape)
            rest = self.plus([replace(Signal.of(zero), terms={m: -u for m, u in before.items()})])
            reach = polynomial_bounds(before, zero, zero)
            low = -sum_up(-low, -reach.lower.clip(-level, level))
            high = sum_up(high, reach.upper.clip(-level, level))
        slack = sum_up(rest.error, np.full(self.shape, self.ball.radius if self.ball else 0.0))
        box = polynomial_bounds(rest.terms, -sum_up(-low, slack), sum_up(high, slack))
        return Box(box.lower.clip(-self.peak, self.peak), box.upper.clip(-self.peak, self.peak))

    @property
    def point(self) -> Floats | None:
        """The set's only element, as for one shift of a sample, or None if it has others."""
        if self.parameters or self.ball or not np.array_equal(self.low, self.high):
            return None
        x = self.terms.get((), 0.0) + self.low
        return x if self.error.max() <= POINT_ERROR * np.abs(x).max() else None

    @property
    def is_box(self) -> bool:
        """Whether `box` is the set itself, but for the rounding of its sides."""
        if self.given is not None:
            return True
        return self.is_plain and self.ball is None

    @property
    def is_plain(self) -> bool:
        """Whether the set is nothing but noise in a box or a ball."""
        return self.exact and not (self.parameters or self.error[self.low == self.high].any())

    @property
    def ranges(self) -> Box:
        """The range of each of its `parameters`."""
        return Box(*np.array([(p.low, p.high) for p in self.parameters]).reshape(-1, 2).T)


def _check_broadcast(shape: tuple[int, ...], onto: tuple[int, ...]) -> None:
    pairs = zip(shape[::-1], onto[::-1], strict=False)
    if len(shape) > len(onto) or any(size not in (1, other) for size, other in pairs):
        raise InputError(f"an array of shape {list(shape)} does not fit the sample's {list(onto)}")
