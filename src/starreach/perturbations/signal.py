"""A sample part of the way through a chain of disturbances.

A signal stands for the arrays  Σₘ m(θ)·terms[m] + n + b + e.  Each monomial m is a product of
parameters (the empty product is 1), n lies between `low` and `high`, b in `ball`, and |e| ≤ `error`
is the rounding so far. Every operation returns a signal that holds each exact result. The noise is
only enclosed once it has been scaled or filtered, so a signal also keeps `value`, which repeats the
operations on numbers and so gives true points.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.errors import InputError, UnsupportedError
from starreach.base.rounding import UNIT, down, gamma, up
from starreach.perturbations.parameters import Direction, Label, Parameter, Phasor
from starreach.relaxations.norms import Norm
from starreach.sets.ball import Ball
from starreach.sets.box import Box

if TYPE_CHECKING:
    from starreach.perturbations.inputs import InputSet

MOST_TERMS, MOST_VALUES = 10_000, 50_000_000
#: A filter's error relative to the input's 2-norm, up to FFT_STEPS steps. Past that it grows in
#: proportion. docs/rounding.md has the count.
FFT_ERROR, FFT_STEPS = 2.0**20 * UNIT, 2**13
MOST_WORDS = 16

Monomial: TypeAlias = tuple[Parameter, ...]
#: A number for each parameter, and for each source of noise its share of the way from low to high,
#: or its point of the unit ball.
Values: TypeAlias = Mapping[Any, Any]


def _size(monomial: Monomial) -> float:
    return math.prod(parameter.size for parameter in monomial)


def _add(a: Floats, b: Floats) -> Floats:
    """An upper bound on a + b, which is exact where the sum is."""
    if not (a.any() and b.any()):
        return a + b
    from starreach.sets.intervals import add_up

    return add_up(a, b)


def _padded(error: Floats) -> Floats:
    """An error bound, after the few operations that computed it."""
    return error * (1 + gamma(16))


def _scaled(low: Floats, high: Floats, *factors: Floats | float) -> tuple[Floats, Floats]:
    """Bounds on n·f, for n from `low` to `high` and f among or between the factors."""
    products = np.array([end * factor for end in (low, high) for factor in factors])
    least, most = products.min(axis=0), products.max(axis=0)
    return np.where(least, down(least), 0.0), np.where(most, up(most), 0.0)


@dataclass(frozen=True, eq=False)
class Signal:
    """An array with open parameters and box noise, for a `Perturbation` to work on.

    Signals add and subtract, and multiply by arrays and by a `Parameter`:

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
    #: What has been done so far, in order.
    causes: tuple[Parameter | Phasor | Label, ...] = ()
    #: For each source of noise, the flat position in it that most shapes each value.
    sources: Mapping[Label, Ints] = field(default_factory=dict)
    #: Whether every n from `low` to `high` can occur.
    exact: bool = True
    #: Rows (weights, bound), each of which says Σ weight·parameter ≤ bound.
    limits: tuple[tuple[Mapping[Parameter, float], float], ...] = ()
    #: The set itself, if it was given as a box. No rounding then widens it.
    given: Box | None = None
    #: The part of the parameters' ranges that is still in question, if not all. See `beyond`.
    window: Box | None = None
    #: Around the noise that shares a norm over the whole array.
    ball: Norm | None = None

    __array_ufunc__ = None  # so that `array * signal` comes here

    @classmethod
    def of(cls, values: ArrayLike | Signal | Parameter, error: ArrayLike = 0.0) -> Signal:
        """A fixed array, which is within `error` of the one that is meant."""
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
        found = {p for c in self.causes if isinstance(c, Phasor) for p in (c.cos, c.sin)}
        found |= {cause for cause in self.causes if isinstance(cause, Parameter)}
        return sorted(found, key=lambda parameter: parameter.serial)

    @property
    def outline(self) -> list[str]:
        """The names of its causes, which do not depend on ε."""
        return [cause.name for cause in self.causes]

    @property
    def labels(self) -> list[str]:
        """What sets it apart from the other members of a union."""
        return [c.name for c in self.causes if isinstance(c, Label) and c not in self.sources]

    def _with(self, **changes: Any) -> Signal:
        return replace(self, given=None, **changes)

    def _stretched(self, factor: float) -> Norm | None:
        return self.ball and self.ball.times(factor)

    def _magnitude(self) -> Floats:
        parts = (_size(monomial) * np.abs(term) for monomial, term in self.terms.items())
        return sum(parts, np.zeros(self.shape)) * (1 + gamma(len(self.terms) + 16))

    def plus(self, others: Iterable[ArrayLike | Signal]) -> Signal:
        """This signal and all the others, added. Arrays broadcast to its shape."""
        terms, low, high, error = dict(self.terms), self.low, self.high, self.error
        causes, sources, limits = list(self.causes), dict(self.sources), list(self.limits)
        exact, summands, ball = self.exact, [self.value], self.ball
        for other in map(Signal.of, others):
            _check_broadcast(other.shape, self.shape)
            if other.sources and other.shape != self.shape:
                raise InputError("a signal with noise must have the sample's shape")
            for monomial, term in other.terms.items():
                total = np.broadcast_to(term, self.shape)
                if (first := terms.get(monomial)) is not None:
                    total = first + term
                    rounded = (first != 0) & (term != 0)
                    error = error + UNIT * _size(monomial) * np.abs(total) * rounded
                terms[monomial] = total
            if len(terms) > MOST_TERMS or len(terms) * low.size > MOST_VALUES:
                raise UnsupportedError(
                    f"the set has too many combinations of parameters: the limit is "
                    f"{MOST_TERMS:,}, and {MOST_VALUES:,} values in all"
                )
            low, high, error = -_add(-low, -other.low), _add(high, other.high), error + other.error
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
        w = np.asarray(weight, np.float64)
        _check_broadcast(w.shape, self.shape)
        rounding = UNIT * self._magnitude() * ((w != 0) & (np.abs(w) != 1))
        low, high = _scaled(self.low, self.high, w) if self.sources else (self.low, self.high)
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
        if factor.low == factor.high:
            return (self * factor.low).labelled(factor.text(factor.low))
        low, high = self.low, self.high
        if self.sources:
            low, high = _scaled(low, high, factor.low, factor.high)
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
            exact=not self.sources,
            ball=self._stretched(factor.size),
        )

    def take(self, steps: ArrayLike) -> Signal:
        """The signal whose step t is this one's `steps[t]`, or 0 where there is no such step."""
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
        return self._with(
            terms={monomial: moved(term) for monomial, term in self.terms.items()},
            low=moved(self.low),
            high=moved(self.high),
            error=moved(self.error),
            value=lambda values: moved(self.value(values)),
            sources={source: moved(where, -1) for source, where in self.sources.items()},
            exact=self.exact and not (repeats or self.ball),
            ball=self.ball and self.ball.times(copies ** (1 / self.ball.order)),
        )

    def filter(self, response: ArrayLike) -> Signal:
        """Bin k of the DFT over all steps, as `numpy.fft.rfft` counts, times `response[k]`."""
        steps, factors = self.shape[0], np.asarray(response)
        if factors.shape != (steps // 2 + 1,):
            raise InputError(f"filter needs a factor for each of the {steps // 2 + 1} bins")
        factors = factors.astype(np.result_type(factors, np.float64))  # numpy's FFT keeps float32
        column = factors.reshape(-1, *[1] * (len(self.shape) - 1))

        def filtered(array: Floats) -> Floats:
            return np.fft.irfft(np.fft.rfft(array, axis=0) * column, steps, axis=0)

        slack = FFT_ERROR * max(steps / FFT_STEPS, 1) * float(np.abs(factors).max())
        # No value grows by more than the 1-norm of the impulse response.
        growth = (np.abs(np.fft.irfft(factors, steps)).sum() + steps * slack) * (1 + gamma(steps))
        noise = np.zeros(self.shape) + growth * np.maximum(-self.low, self.high).max(axis=0)
        rounding = slack * sum(_size(m) * np.linalg.norm(t, axis=0) for m, t in self.terms.items())
        return self._with(
            terms={monomial: filtered(term) for monomial, term in self.terms.items()},
            low=-noise,
            high=noise,
            error=_padded(np.zeros(self.shape) + growth * self.error.max(axis=0) + rounding),
            value=lambda values: filtered(self.value(values)),
            # By Parseval. No factor bounds the growth of a 1-norm.
            ball=self.ball and Norm(2, self.ball.radius).times(np.abs(factors).max()),
            exact=not self.sources,
        )

    def noisy(
        self,
        low: ArrayLike,
        high: ArrayLike,
        *,
        name: str = "noise",
        clip: tuple[float, float] | None = None,
    ) -> Signal:
        """Each value plus its own noise from `low` to `high`, which takes none out past `clip`."""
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
            low=-_add(-self.low, -least),
            high=_add(self.high, most),
            value=value,
            causes=(*self.causes, source),
            sources={**self.sources, source: np.arange(least.size).reshape(self.shape)},
            exact=exact,
        )

    def within(self, norm: Norm, *, name: str = "noise") -> Signal:
        """The array plus any noise in this ball."""
        source, zero = Direction(name), np.zeros(self.shape)

        def value(values: Values) -> Floats:
            return norm.nearest(norm.radius * values[source].ravel()).reshape(self.shape)

        where: dict[Label, Ints] = {source: np.arange(zero.size).reshape(self.shape)}
        ball = norm if norm.radius else None
        return self + Signal({}, zero, zero, zero, value, (source,), where, ball=ball)

    def labelled(self, text: str) -> Signal:
        """The same set, with more words for its counterexamples."""
        return replace(self, causes=(*self.causes, Label(text)))

    def words(self, theta: ArrayLike = ()) -> str:
        """What the θ of `inputs` does, as in "gain -5.2 dB"."""
        values = dict(zip(self.parameters, np.asarray(theta) * self.units, strict=True))
        paired = {p for c in self.causes if isinstance(c, Phasor) for p in (c.cos, c.sin)}
        phrases = [cause.words(values) for cause in self.causes if cause not in paired]
        if len(phrases) > MOST_WORDS:
            phrases[MOST_WORDS:] = [f"and {len(phrases) - MOST_WORDS} more"]
        return ", ".join(phrases)

    def box(self) -> Box:
        """A box around the set."""
        return self.given or self._hull

    @cached_property
    def _hull(self) -> Box:
        return self._around(self.ball.radius if self.ball else 0.0)

    @np.errstate(over="ignore", invalid="ignore")
    def _around(self, radius: float) -> Box:
        """A box around all but the ball, and this much wider."""
        low, high, slack = self.low, self.high, _add(self.error, np.full(self.shape, radius))
        for monomial, term in self.terms.items():
            if not monomial:
                continue
            least = most = np.ones(())
            for parameter in monomial:
                least, most = _scaled(least, most, parameter.low, parameter.high)
            least, most = _scaled(least, most, term)
            low, high = -_add(-low, -least), _add(high, most)
        return self._offset(-_add(-low, slack), _add(high, slack))

    def _offset(self, low: Floats, high: Floats) -> Box:
        fixed = self.terms.get((), np.zeros(self.shape))
        lower, upper = -_add(-fixed, -low), _add(fixed, high)
        if not (np.isfinite(lower).all() and np.isfinite(upper).all()):
            raise InputError("the set is infinite or holds a NaN; lower eps")
        return Box(lower, upper)

    @property
    def is_box(self) -> bool:
        """Whether `box` is the set itself, but for the rounding of its sides."""
        if self.given is not None:
            return True
        return self._is_plain and self.ball is None

    @property
    def _is_plain(self) -> bool:
        return self.exact and not (self.parameters or self.error[self.low == self.high].any())

    @property
    def _ranges(self) -> Box:
        return Box(*np.array([(p.low, p.high) for p in self.parameters]).reshape(-1, 2).T)

    def _extends(self, other: Signal) -> bool:
        """Whether the other has the same terms and limits, over ranges that are no wider."""
        if self.outline != other.outline or self.window is not None:
            return False
        twin = dict(zip(other.parameters, self.parameters, strict=True))
        terms = {tuple(map(twin.get, monomial)): term for monomial, term in other.terms.items()}
        limits = [({twin[p]: w for p, w in row.items()}, bound) for row, bound in other.limits]
        return (
            all(wide.low <= p.low and p.high <= wide.high for p, wide in twin.items())
            and terms.keys() == self.terms.keys()
            and all(np.array_equal(term, terms[m]) for m, term in self.terms.items())
            and limits == list(self.limits)
        )

    def holds(self, other: Signal) -> bool:
        """True only if the other lies inside."""
        if self.is_box:
            box, inner = self.box(), other.box()
            return box.contains(inner.lower) and box.contains(inner.upper)
        noise = (self.low <= other.low) & (other.high <= self.high) & (other.error <= self.error)
        ball = other.ball is None or (self.ball is not None and self.ball.holds(other.ball))
        return bool(noise.all()) and ball and self._extends(other)

    def beyond(self, inner: Signal, most: int) -> list[Signal]:
        """Up to `most` parts of this set that hold all of it outside `inner`, or else the whole."""
        same_noise = np.array_equal([self.low, self.high], [inner.low, inner.high])
        same_noise &= self.ball == inner.ball
        # A phasor's range is a disc, so the corners of the inner box were never proved.
        has_disc = any(isinstance(cause, Phasor) for cause in self.causes)
        if has_disc or not (same_noise and self._extends(inner)):
            return [self]
        # Peel a slab off each side of each range in turn, until the inner box is left.
        low, high, goal, windows = self._ranges.lower, self._ranges.upper, inner._ranges, []
        for here in np.eye(len(low), dtype=bool):
            if (cut := np.where(here, goal.lower, low)) @ here > low @ here:
                windows.append(Box(low, np.where(here, cut, high)))
            low = cut
            if (cut := np.where(here, goal.upper, high)) @ here < high @ here:
                windows.append(Box(np.where(here, cut, low), high))
            high = cut
        if not 0 < len(windows) <= most or self.limits:  # a slab might hold no allowed point
            return [self]
        return [replace(self, window=window) for window in windows]

    @cached_property
    def units(self) -> Floats:
        """What θ = 1 means for each parameter: engines see a phasor in the unit disc."""
        paired = {p for c in self.causes if isinstance(c, Phasor) for p in (c.cos, c.sin)}
        return np.array([p.high if p in paired else 1.0 for p in self.parameters])

    def inputs(self, arrange: Callable[[Array], Array] = np.asarray) -> InputSet:
        """The set for an engine. `arrange` moves a sample's values into the model's shape.

        Its θ, times `units`, are the values of the parameters.
        """
        from starreach.perturbations.inputs import InputSet, Limits
        from starreach.perturbations.products import products

        def arranged(box: Box) -> Box:
            return Box(arrange(box.lower), arrange(box.upper))

        if self.is_box:
            return InputSet(arranged(self.box()))
        parameters, units = self.parameters, self.units
        index = {parameter: i for i, parameter in enumerate(parameters)}
        terms = {tuple(map(index.__getitem__, m)): term for m, term in self.terms.items() if m}
        linear = all(len(monomial) == 1 for monomial in terms)
        monomials = [(i,) for i in range(len(index))] if linear else sorted(terms)
        order = arrange(np.arange(self.low.size).reshape(self.shape))
        basis = np.zeros((len(monomials), *order.shape))
        for j, monomial in enumerate(monomials):
            if monomial in terms:
                basis[j] = arrange(terms[monomial]) * units[list(monomial)].prod()
        error = self.error
        if (units != 1).any():
            error = _padded(error + gamma(max(map(len, monomials))) * self._magnitude())
        offset = self._offset(self.low, self.high) if parameters else self._around(0.0)
        self.box()  # refuses an infinite set
        ball = self.ball and Ball(arranged(offset), self.ball)
        limits = None
        if self.limits:
            matrix = [[row.get(p, 0.0) for p in parameters] for row, _ in self.limits]
            limits = Limits(np.array(matrix), np.array([bound for _, bound in self.limits]))

        def realise(theta: Floats, delta: Floats) -> Floats:
            x = np.empty(self.shape)
            x.ravel()[order] = delta
            return arrange(self._point(theta * units, x, offset))

        return InputSet(
            ball.hull if ball else arranged(offset),
            self.window or Box(self._ranges.lower / units, self._ranges.upper / units),
            basis,
            front=None if linear else products(len(index), tuple(monomials)),
            error=arrange(error) if parameters and error.any() else 0.0,
            limits=limits,
            balls=tuple((index[c.cos], index[c.sin]) for c in self.causes if isinstance(c, Phasor)),
            realise=None if (self.exact and parameters) or self._is_plain else realise,
            ball=ball,
        )

    def _point(self, theta: Floats, delta: Floats, offset: Box) -> Floats:
        """A true point, whose sources of noise lean as δ does within the offset."""
        width = offset.upper - offset.lower
        share = np.divide(delta - offset.lower, width, np.full(self.shape, 0.5), where=width > 0)
        values: dict[Any, Any] = dict(zip(self.parameters, theta, strict=True))
        beyond = delta - np.clip(delta, offset.lower, offset.upper)
        direction = beyond / (self.ball.radius if self.ball else 1.0)
        for source, where in self.sources.items():
            rest, lean = (
                (0.0, direction) if isinstance(source, Direction) else (0.5, share.clip(0, 1))
            )
            values[source] = np.full(self.shape, rest)
            values[source].ravel()[where[where >= 0]] = lean[where >= 0]
        return self.value(values)


def _check_broadcast(shape: tuple[int, ...], onto: tuple[int, ...]) -> None:
    pairs = zip(shape[::-1], onto[::-1], strict=False)
    if len(shape) > len(onto) or any(size not in (1, other) for size, other in pairs):
        raise InputError(f"an array of shape {list(shape)} does not fit the sample's {list(onto)}")
