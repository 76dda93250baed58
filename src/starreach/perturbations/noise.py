"""Noise of any shape: the kinds whose set is a box, or a ball of some norm.

These sets have a degree of freedom for every value, so they are proved only at far lower levels
than sets with few parameters. The sides of a box are rounded to the nearest float64, so it holds
every floating-point input of the real set. SFSI, SFAI, MFSI and MFAI are those of Pal and Johnson,
"Formal Verification of Long Short-Term Memory based Audio Classifiers: A Star based Approach",
FMAS 2023.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Floats
from starreach.base.errors import InputError
from starreach.base.rounding import gamma, up
from starreach.perturbations.base import Perturbation, Sample
from starreach.perturbations.description import Description, Flag, amplitude
from starreach.perturbations.signal import Signal
from starreach.relaxations.norms import Norm
from starreach.sets.box import Box


def _one_feature(features: dict[int | str, float]) -> dict[str, int | str]:
    if list(features.values()) != [1]:
        raise InputError("sfsi and sfai move a single feature; give one `feature=`, with no factor")
    return {"feature": next(iter(features))}


def features(text: str) -> dict[int | str, float]:
    """Reads positions or names, each with any factor on ε, as in "0,3" or "s4=0.1,s7=5"."""
    found: dict[int | str, float] = {}
    for part in text.split(","):
        name, _, factor = part.rpartition("=") if "=" in part else (part, "", "1")
        key = int(name) if name.strip().removeprefix("-").isdecimal() else name.strip()
        if key == "" or found.setdefault(key, float(factor)) != float(factor):
            raise ValueError(text)
    return found


def position_of(name: str, names: Sequence[str]) -> int:
    """Finds a feature by its name, in any letter case that leaves no doubt."""
    for spell in (str, str.casefold):
        if (spelt := list(map(spell, names))).count(spell(name)) == 1:
            return spelt.index(spell(name))
    known = f"its features are {', '.join(names)}" if names else "its features have no names"
    raise InputError(
        f"the data has no single feature {name!r}; {known}, and positions count from 0"
    )


FEATURE = Flag(
    "feature",
    {
        "type": features,
        "metavar": "F[=FACTOR]",
        "help": "positions from 0 or names, as in 0,3 or s4=0.1,s7=5 (default: first, or all)",
    },
    _one_feature,
)
_STEP = Flag("step", {"type": int, "metavar": "T", "help": "from 0 (default: -1, the last)"})
_CLIP = Flag(
    "clip", {"type": float, "nargs": 2, "metavar": ("LOW", "HIGH"), "help": "limits on the values"}
)
_OF_MEAN = Description(axis="ε (share of the mean)", unit="%", guess=0.1, by_feature=True)


def only(index: int | str | None, size: int, what: str) -> slice:
    """Selects the one position `index` of an axis, or all of them for None."""
    if index is None:
        return slice(None)
    if not isinstance(index, Integral) or not -size <= index < size:
        raise InputError(f"there is no {what} {index!r}: the sample has {what}s 0 to {size - 1}")
    return slice(int(index) % size, int(index) % size + 1)


def _about_mean(
    sample: Sample, eps: float, feature: int | str | None, step: int | None
) -> tuple[Floats, Floats]:
    """Returns the sides of a box in which values move by ε·|their feature's mean over time|.

    Args:
        sample: The sample, [time, feature].
        eps: The share of the mean.
        feature: The one feature that moves, or None for all.
        step: The one step that moves, or None for all.
    """
    x, mean = sample.x, sample.whole.mean
    steps, features = only(step, sample.whole.length, "step"), only(feature, len(mean), "feature")
    moves = np.full(len(x), True) if step is None else sample.steps == steps.start
    radius = np.zeros((len(x), len(mean)))
    radius[moves, features] = eps * np.abs(mean)[features]
    return x - radius.reshape(x.shape), x + radius.reshape(x.shape)


class BoxKind(Perturbation):
    """A kind whose set is a box, and so is given by its two sides."""

    @abstractmethod
    def _sides(self, sample: Sample) -> tuple[Floats, Floats]:
        """Returns the lower and the upper side of the box around the sample."""

    @np.errstate(over="ignore", invalid="ignore")
    def box(self, x: ArrayLike, sample_rate: int | None = None) -> Box:
        return self._finite_box(*self._sides(Sample(np.asarray(x))))

    def _box_around(self, sample: Sample) -> Box:
        if len(sample.x) == sample.whole.length:  # A subclass may have its own `box`.
            return super()._box_around(sample)
        return self._finite_box(*self._sides(sample))

    def overlap(self, rate: int | None) -> tuple[int, int] | None:
        return 0, 0


class _OneFeature(BoxKind):
    """A kind that moves one feature, which is given by its position or its name."""

    feature: int | str

    def _named(self, feature_names: Sequence[str]) -> Self:
        if not isinstance(self.feature, str):
            return self
        return self._changed(feature=position_of(self.feature, feature_names))


@dataclass(frozen=True)
class SFSI(_OneFeature):
    """Single feature, single instance: one value moves by ε·|its feature's mean over time|.

    `feature` and `step` count from 0, or if negative from the end. ε is a fraction: 0.5 is 50%.

    Example:
        >>> SFSI(0.5).box([[1, 8], [3, 8]]).upper.tolist()
        [[1.0, 8.0], [4.0, 8.0]]
    """

    name = "sfsi"
    description = replace(
        _OF_MEAN,
        title="SFSI",
        definition="one feature, at one step, moves by up to ε of its mean",
        flags=(FEATURE, _STEP),
    )
    eps: float
    _: KW_ONLY
    feature: int | str = 0
    step: int = -1

    def _sides(self, sample: Sample) -> tuple[Floats, Floats]:
        return _about_mean(sample, self.eps, self.feature, self.step)


@dataclass(frozen=True)
class SFAI(_OneFeature):
    """Single feature, all instances: one feature moves by ε·|its mean over time| at every step.

    `feature` counts from 0, or if negative from the end. ε is a fraction: 0.5 is 50%.

    Example:
        >>> SFAI(0.5, feature=1).box([[1, 8], [3, 8]]).upper.tolist()
        [[1.0, 12.0], [3.0, 12.0]]
    """

    name = "sfai"
    description = replace(
        _OF_MEAN,
        title="SFAI",
        definition="one feature, at each step, moves by up to ε of its mean",
        flags=(FEATURE,),
    )
    eps: float
    _: KW_ONLY
    feature: int | str = 0

    def _sides(self, sample: Sample) -> tuple[Floats, Floats]:
        return _about_mean(sample, self.eps, self.feature, None)


@dataclass(frozen=True)
class MFSI(BoxKind):
    """Multi-feature, single instance: at one step, each feature moves by ε·|its mean over time|.

    `step` counts from 0, or if negative from the end. ε is a fraction: 0.5 is 50%.

    Example:
        >>> MFSI(0.5).box([[1, 8], [3, 8]]).upper.tolist()
        [[1.0, 8.0], [4.0, 12.0]]
    """

    name = "mfsi"
    description = replace(
        _OF_MEAN,
        title="MFSI",
        definition="each feature, at one step, moves by up to ε of its mean",
        flags=(_STEP,),
    )
    eps: float
    _: KW_ONLY
    step: int = -1

    def _sides(self, sample: Sample) -> tuple[Floats, Floats]:
        return _about_mean(sample, self.eps, None, self.step)


@dataclass(frozen=True)
class MFAI(BoxKind):
    """Multi-feature, all instances: every value moves by ε·|its feature's mean over time|.

    ε is a fraction: 0.5 is 50%.

    Example:
        >>> MFAI(0.5).box([[1, 8], [3, 8]]).upper.tolist()
        [[2.0, 12.0], [4.0, 12.0]]
    """

    name = "mfai"
    description = replace(
        _OF_MEAN,
        title="MFAI",
        definition="each feature, at each step, moves by up to ε of its mean",
    )
    eps: float

    def _sides(self, sample: Sample) -> tuple[Floats, Floats]:
        return _about_mean(sample, self.eps, None, None)


@dataclass(frozen=True)
class _UniformBox(BoxKind):
    """Every value moves by one radius, within any limits `clip`."""

    eps: float
    _: KW_ONLY
    clip: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.clip is not None:
            if np.shape(self.clip) != (2,) or not self.clip[0] <= self.clip[1]:
                raise InputError(f"clip must be (low, high) with low ≤ high, not {self.clip}")
            object.__setattr__(self, "clip", (float(self.clip[0]), float(self.clip[1])))

    def _radius(self, sample: Sample) -> float:
        """Returns how far each value of the sample may move."""
        return self.eps

    def _sides(self, sample: Sample) -> tuple[Floats, Floats]:
        x, radius = sample.x, self._radius(sample)
        low, high = self.clip or (-math.inf, math.inf)
        # A value on the limit may have been rounded past it, as float32(0.1) is past 0.1.
        slack = np.abs(x) * 2.0**-23
        if (x + slack < low).any() or (x - slack > high).any():
            raise InputError(
                f"the values span {x.min():g} to {x.max():g}, outside the clipping range "
                f"{low:g} to {high:g}; widen that range"
            )
        return np.clip(low, x - radius, x), np.clip(high, x, x + radius)

    def disturb(self, signal: Signal, sample: Sample) -> Signal | Iterable[Signal]:
        redefined = type(self).box is not BoxKind.box
        if signal is sample.clean or self.clip is None or redefined:
            return super().disturb(signal, sample)
        self._box_around(sample)  # This refuses a sample outside the limits.
        radius = self._radius(sample) * (1 + gamma(64))  # 10^(ε/20) errs by a few dozen UNIT.
        return signal.noisy(-radius, radius, name=f"{self.name} noise", clip=self.clip)


@dataclass(frozen=True)
class Linf(_UniformBox):
    """Every value moves by at most ε, and stays within `clip` = (low, high) if that is given.

    Example:
        >>> Linf(0.25, clip=(0, 1)).box([0.5, 1.0]).upper.tolist()
        [0.75, 1.0]
    """

    name = "linf"
    description = Description(definition="each value moves by up to ε", guess=0.01, flags=(_CLIP,))


@dataclass(frozen=True)
class Decibel(_UniformBox):
    """Every value moves by at most max|x|·10^(ε/20): noise ε decibels from the clip's peak.

    Values stay within `clip` = (low, high), if that is given.

    Example:
        >>> Decibel(-20).box([0.0, -0.5]).upper.tolist()
        [0.05, -0.45]
    """

    name = "db"
    description = Description(
        definition="each value gets noise of up to ε from the clip's peak",
        axis="ε (dB from the peak)",
        unit="dB",
        level=True,
        highest=0.0,
        guess=-80.0,
        flags=(_CLIP,),
    )

    def _check_eps(self) -> None:
        if self.eps > 0:
            raise InputError(
                f"eps of db is {self.eps:g}, louder than the clip; noise under its peak is "
                f"negative, as in {-self.eps:g}"
            )

    def _radius(self, sample: Sample) -> float:
        return sample.whole.peak * math.pow(10.0, self.eps / 20)


@dataclass(frozen=True)
class _NormBall(Perturbation):
    """One norm bounds the noise of the whole sample."""

    order: ClassVar[int] = 2
    eps: float

    def _radius(self, sample: Sample) -> float:
        """Returns the norm of the noise on the whole sample, rounded up."""
        return self.eps

    def overlap(self, rate: int | None) -> tuple[int, int] | None:
        return 0, 0

    def disturb(self, signal: Signal, sample: Sample) -> Signal:
        return signal.within(Norm(self.order, self._radius(sample)), name=f"{self.name} noise")


@dataclass(frozen=True)
class L2(_NormBall):
    """x + δ, with ‖δ‖₂ ≤ ε over the whole sample.

    Example:
        >>> L2(0.25).box([0.5, 1.0]).upper.round(9).tolist()
        [0.75, 1.25]
    """

    name = "l2"
    description = Description(
        title="L2",
        definition="any noise with a 2-norm of up to ε is added",
        axis="ε (2-norm)",
        guess=0.1,
    )


@dataclass(frozen=True)
class L1(_NormBall):
    """x + δ, with ‖δ‖₁ ≤ ε over the whole sample.

    Example:
        >>> L1(0.25).box([0.5, 1.0]).lower.round(9).tolist()
        [0.25, 0.75]
    """

    name = "l1"
    description = Description(
        title="L1",
        definition="any noise with a 1-norm of up to ε is added",
        axis="ε (1-norm)",
        guess=0.3,
    )
    order = 1


@dataclass(frozen=True)
class SNR(_NormBall):
    """x + δ, with ‖δ‖₂ ≤ ‖x‖₂·10^(ε/20): any noise at all, down to a signal-to-noise ratio of −ε.

    Example:
        >>> SNR(-20).box([3.0, 4.0]).upper.round(9).tolist()
        [3.5, 4.5]
    """

    name = "snr"
    description = Description(
        title="SNR",
        definition="noise of any shape is added at up to ε",
        axis="ε (dB from the clip's level)",
        unit="dB",
        level=True,
        snr=True,
        highest=0.0,
        guess=-60.0,
    )

    def _check_eps(self) -> None:
        if self.eps > 0:
            raise InputError(
                f"eps of snr is {self.eps:g}, louder than the sample; eps is the noise's level, so "
                f"an SNR of {self.eps:g} dB is {-self.eps:g}"
            )

    def _radius(self, sample: Sample) -> float:
        whole = sample.whole
        norm = whole.rms * math.sqrt(whole.size) * (1 + gamma(whole.size + 16))
        return float(up(norm * amplitude(self.eps)[1])) if norm else 0.0
