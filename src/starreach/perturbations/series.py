"""Faults that sensors have: a wrong offset or scale, and steps that come late or not at all.

The first kinds have one parameter for each feature. `Shift` and `Drop` are finite, so their sets
are unions with one member for each case.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from typing import Any

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.errors import InputError
from starreach.base.rounding import UNIT
from starreach.perturbations.base import MOST_COMBINATIONS, Perturbation, Sample
from starreach.perturbations.description import Description
from starreach.perturbations.noise import FEATURE, only
from starreach.perturbations.signal import Parameter, Signal

_FEATURES = replace(FEATURE, keywords=lambda positions: {"features": positions})
_STEPS = Description(axis="ε (steps)", unit="steps", whole=True, guess=1.0, by_feature=True)


@dataclass(frozen=True)
class _PerFeature(Perturbation):
    """One parameter from −ε to ε for each feature, or for each of `features`."""

    description = Description(guess=0.01, by_feature=True, flags=(_FEATURES,))
    eps: float
    features: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.features is not None:
            given = list(self.features) if np.iterable(self.features) else [self.features]
            if not given or not all(
                np.asarray(f).dtype.kind in "iu" and not np.ndim(f) for f in given
            ):
                raise InputError(
                    f"the features of {self.name} are positions from 0, not {self.features!r}"
                )
            object.__setattr__(self, "features", tuple(sorted(set(map(int, given)))))

    @cached_property
    def _worded(self) -> dict[str, str]:
        listed = ",".join(map(str, self.features or ()))
        return {"features": listed and f"features={listed}"}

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
        chosen = {only(f, count, "feature").start for f in self.features or range(count)}

        def part(feature: int) -> Signal:
            mask = np.eye(1, count, feature).reshape(shape)
            name = self.name if count == 1 else f"feature {feature} {self.name}"
            change = Parameter(name, -self.eps, self.eps)
            if self.description.unit == "%":
                change = replace(change, unit="%", shown=lambda share: 100 * share)
            return self._direction(signal, sample, mask).times(change)

        return signal.plus(map(part, sorted(chosen)))


class Bias(_PerFeature):
    """x[t, f] + b_f, with |b_f| ≤ ε: each sensor is off by a constant.

    `features` lists the positions of those that move, from 0. By default all do.

    Example:
        >>> Bias(0.5, features=[1]).box([[1, 8], [3, 8]]).upper.round(9).tolist()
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

    `features` lists the positions of those that move, from 0. By default all do.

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

    `features` lists the positions of those that move, from 0. By default all do.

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
