"""Faults that sensors have: a wrong offset or scale, and steps that come late or not at all.

The first kinds have one parameter for each feature. `Shift` and `Drop` are finite, so their sets
are unions with one member for each case.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.errors import InputError
from starreach.base.rounding import UNIT
from starreach.perturbations.base import MOST_COMBINATIONS, Perturbation, Sample
from starreach.perturbations.description import Description
from starreach.perturbations.identity import digest
from starreach.perturbations.noise import FEATURE, only, position_of
from starreach.perturbations.signal import Parameter, Signal

_FEATURES = replace(FEATURE, keywords=lambda features: {"features": features})
_STEPS = Description(axis="ε (steps)", unit="steps", whole=True, guess=1.0, by_feature=True)


#: A label that would be longer than this counts its features, in place of listing them.
_LONGEST_LABEL = 32


class _Feature(NamedTuple):
    """A feature that moves by `factor`·ε. One that has a name gets its position from the data."""

    name: str
    position: int | None
    factor: float

    def __str__(self) -> str:
        return f"{self.name or self.position}{f'×{self.factor:g}' * (self.factor != 1)}"


def _chosen_features(given: Any, kind: str) -> tuple[int, ...] | tuple[_Feature, ...]:
    """Reads the argument `features`. Positions with no factor stay plain numbers."""
    if not hasattr(given, "items"):  # A dictionary and a pandas series have that.
        keys = list(given) if np.iterable(given) and not isinstance(given, str) else [given]
        if keys and all(isinstance(key, _Feature) for key in keys):
            return tuple(keys)
    pairs = list(given.items()) if hasattr(given, "items") else [(key, 1) for key in keys]
    if not pairs or not all(
        isinstance(k, Integral | str) and not isinstance(k, bool) for k, _ in pairs
    ):
        raise InputError(f"the features of {kind} are positions from 0 or names, not {given!r}")
    for key, factor in pairs:
        if not (isinstance(factor, Real) and 0 <= float(factor) < math.inf):
            raise InputError(f"the factor of feature {key} must be 0 or more, not {factor!r}")
    if all(isinstance(key, Integral) and factor == 1 for key, factor in pairs):
        return tuple(sorted({int(key) for key, _ in pairs}))
    return tuple(
        _Feature(str(k), None, float(f)) if isinstance(k, str) else _Feature("", int(k), float(f))
        for k, f in dict(pairs).items()
    )


@dataclass(frozen=True)
class _PerFeature(Perturbation):
    """One parameter for each feature, or for each of `features`, from −ε to ε times its factor."""

    description = Description(guess=0.01, by_feature=True, flags=(_FEATURES,))
    eps: float
    features: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.features is not None:
            object.__setattr__(self, "features", _chosen_features(self.features, self.name))

    @property
    def _is_plain(self) -> bool:
        return not (self.features and isinstance(self.features[0], _Feature))

    def _located(self, names: Sequence[str] = ()) -> list[_Feature]:
        """Lists `features` with their positions, in the order of those."""
        if self._is_plain:
            return [_Feature("", position, 1.0) for position in self.features]
        located = (
            f._replace(position=position_of(f.name, names)) if f.position is None else f
            for f in self.features
        )
        return sorted(located, key=lambda f: f.position)

    def _named(self, feature_names: Sequence[str]) -> Self:
        return self if self._is_plain else self._changed(features=self._located(feature_names))

    @cached_property
    def _worded(self) -> dict[str, str]:
        listed = ",".join(map(str, self.features or ()))
        if self._is_plain:
            return {"features": listed and f"features={listed}"}
        label = f"features={listed}"
        label = label if len(label) <= _LONGEST_LABEL else f"on {len(self.features)} features"
        return {"features": f"{label}@{digest(np.array([f[1:] for f in self.features], float))}"}

    def _details(self) -> str:
        if self._is_plain:
            return super()._details()
        factors = (f"{f.factor!r} for {f.name or f'feature {f.position}'}" for f in self.features)
        return f"times {', '.join(factors)}; no other feature moves"

    def _step(self, sample: Sample) -> Floats:
        """Returns the values that count as features."""
        return sample.x if sample.tabular else np.asarray(sample.x[0])

    def overlap(self, rate: int | None) -> tuple[int, int] | None:
        return 0, 0

    @abstractmethod
    def _direction(self, signal: Signal, sample: Sample, mask: Floats) -> Signal:
        """Returns what a parameter multiplies, for the feature that is 1 in `mask`."""

    def disturb(self, signal: Signal, sample: Sample) -> Signal:
        count, shape = self._step(sample).size, self._step(sample).shape
        every = [_Feature("", position, 1.0) for position in range(count)]
        chosen: dict[int, _Feature] = {}
        for each in self._located() if self.features else every:
            position = only(each.position, count, "feature").start
            if chosen.setdefault(position, each).factor != each.factor:
                raise InputError(f"feature {position} of {self.name} is given two factors")

        def part(position: int) -> Signal:
            mask, feature = np.eye(1, count, position).reshape(shape), chosen[position]
            name = f"{feature.name or f'feature {position}'} {self.name}"
            most = self.eps * feature.factor
            change = Parameter(self.name if count == 1 else name, -most, most)
            if self.description.unit == "%":
                change = replace(change, unit="%", shown=lambda share: 100 * share)
            return self._direction(signal, sample, mask).times(change)

        return signal.plus(map(part, sorted(chosen)))


class Bias(_PerFeature):
    """x[t, f] + b_f, with |b_f| ≤ ε: each sensor is off by a constant.

    `features` lists those that move, by their positions from 0 or their names in the data. By
    default all do. A dictionary gives each a factor on ε, as in `{"s4": 0.1, "s7": 5}`.

    Example:
        >>> Bias(0.25, features={1: 2}).box([[1, 8], [3, 8]]).upper.round(9).tolist()
        [[1.0, 8.5], [3.0, 8.5]]
    """

    name = "bias"
    description = replace(
        _PerFeature.description, definition="each feature is off by a constant of up to ε"
    )

    def _direction(self, signal: Signal, sample: Sample, mask: Floats) -> Signal:
        return Signal.of(mask)


class Scale(_PerFeature):
    """x[t, f]·(1 + s_f), with |s_f| ≤ ε: each sensor's sensitivity is off.

    `features` chooses those that move, as for `Bias`.

    Example:
        >>> Scale(0.5).box([[1, 8], [-2, 8]]).upper.round(9).tolist()
        [[1.5, 12.0], [-1.0, 12.0]]
    """

    name = "scale"
    description = replace(
        _PerFeature.description,
        definition="each feature is scaled up or down by up to ε",
        axis="ε (share of the value)",
        unit="%",
    )

    def _direction(self, signal: Signal, sample: Sample, mask: Floats) -> Signal:
        return signal * mask


class Drift(_PerFeature):
    """x[t, f] + d_f·t/(T − 1), with |d_f| ≤ ε: each sensor's offset grows steadily from 0.

    `features` chooses those that move, as for `Bias`.

    Example:
        >>> Drift(1).box([[0], [0], [0]]).upper.round(9).tolist()
        [[0.0], [0.5], [1.0]]
    """

    name = "drift"
    description = replace(
        _PerFeature.description, definition="each feature drifts steadily, to end up to ε off"
    )

    def _step(self, sample: Sample) -> Floats:
        return np.asarray(sample.x[0])  # A drift needs time, so a row's one axis is that.

    def _direction(self, signal: Signal, sample: Sample, mask: Floats) -> Signal:
        ramp = sample.along_time(sample.steps / max(sample.whole.length - 1, 1)) * mask
        return Signal.of(ramp, 2 * UNIT * ramp)


@dataclass(frozen=True)
class Shift(Perturbation):
    """Every whole shift of up to ε steps, either way.

    A series repeats its end value. Audio gets zeros: that is a sample with one axis, and with a
    sample rate or an audio kind in the chain. A [time, channel] sample with a rate may be either,
    so both are in its set.

    Example:
        >>> Shift(1).box([[1], [2], [4]]).lower.tolist()
        [[1.0], [1.0], [2.0]]
    """

    name = "shift"
    description = replace(_STEPS, definition="the sample comes early or late by up to ε")
    eps: float

    def combinations(self, sample: Sample) -> int:
        return 2 * len(self._sizes(sample)) * len(self._zero_fills(sample)) + 1

    def _sizes(self, sample: Sample) -> range:
        # Past the sample's length, a shift gives nothing new.
        return range(1, min(int(self.eps), sample.whole.length) + 1)

    def overlap(self, rate: int | None) -> tuple[int, int] | None:
        return int(self.eps), int(self.eps)

    @staticmethod
    def _zero_fills(sample: Sample) -> dict[bool, str]:
        """Lists whether the gap gets zeros, with the words that tell two ways apart."""
        if sample.x.ndim > 1 and sample.is_audio:
            return {True: ", with zeros", False: ", repeating the end"}
        return {sample.is_audio and not sample.series: ""}

    def _prepare(self, rate: int | None, series: bool) -> str:
        # On samples with one axis, a row without this option is about the shift with zeros.
        return "fill=edge" if series else ""

    def disturb(self, signal: Signal, sample: Sample) -> Iterator[Signal]:
        steps = np.arange(len(sample.x))
        yield signal.labelled("no shift")
        for size, (zeros, how) in product(self._sizes(sample), self._zero_fills(sample).items()):
            for shift, way in ((size, "later"), (-size, "earlier")):
                source = steps - shift if zeros else np.clip(steps - shift, 0, steps[-1])
                yield signal.take(source).labelled(f"shift {shift} ({way}{how})")


@dataclass(frozen=True)
class Drop(Perturbation):
    """Up to ε steps after the first are lost, and each repeats the last one kept.

    Example:
        >>> Drop(1).box([[1], [2], [4]]).lower.tolist()
        [[1.0], [1.0], [2.0]]
    """

    name = "drop"
    description = replace(
        _STEPS, definition="up to ε may be lost, each repeating the last one kept"
    )
    eps: float

    def combinations(self, sample: Sample) -> int:
        total, later = 0, len(sample.x) - 1
        for lost in range(min(int(self.eps), later) + 1):
            if (total := total + math.comb(later, lost)) > MOST_COMBINATIONS:
                break
        return total

    def disturb(self, signal: Signal, sample: Sample) -> Iterator[Signal]:
        steps = len(sample.x)
        yield signal.labelled("no drop")
        for count in range(1, min(int(self.eps), steps - 1) + 1):
            for lost in combinations(range(1, steps), count):
                kept = np.arange(steps)
                kept[list(lost)] = 0
                words = f"drop of step{'s' * (count > 1)} {' and '.join(map(str, lost))}"
                yield signal.take(np.maximum.accumulate(kept)).labelled(words)
