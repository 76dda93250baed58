"""The kinds under which each value moves by itself, so that the set is a box.

The ends of a box are rounded to the nearest float64, so it holds every floating-point input of the
real set.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError
from starreach.base.reading import read_arrays
from starreach.base.rounding import gamma
from starreach.perturbations.base import Perturbation, Sample
from starreach.perturbations.description import Description, Flag
from starreach.perturbations.identity import digest
from starreach.perturbations.signal import Signal
from starreach.sets.box import Box


def _one_feature(positions: list[int]) -> dict[str, int]:
    if len(positions) != 1:
        raise InputError("sfsi and sfai move a single feature; give one `feature=`")
    return {"feature": positions[0]}


def _read_box(path: str) -> dict[str, Any]:
    return dict(zip(("lower", "upper"), read_arrays(path, "lower", "upper"), strict=True))


def positions(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


FEATURE = Flag(
    "feature",
    {"type": positions, "metavar": "F", "help": "from 0, as in 2 or 0,3 (default: first, or all)"},
    _one_feature,
)
RELATIVE = Flag("relative", {"action": "store_true", "help": "it holds offsets from the sample"})
_STEP = Flag("step", {"type": int, "metavar": "T", "help": "from 0 (default: -1, the last)"})
_CLIP = Flag(
    "clip", {"type": float, "nargs": 2, "metavar": ("LOW", "HIGH"), "help": "limits on the values"}
)
_BOX = Flag(
    "box", {"metavar": "FILE.npz", "help": "the arrays lower and upper"}, _read_box, required=True
)
_OF_MEAN = Description(axis="ε (share of the mean)", unit="%", guess=0.1, by_feature=True)


def only(index: int | None, size: int, what: str) -> slice:
    """The one position `index` of an axis, or all of them for None."""
    if index is None:
        return slice(None)
    if not isinstance(index, Integral) or not -size <= index < size:
        raise InputError(f"there is no {what} {index!r}: the sample has {what}s 0 to {size - 1}")
    return slice(int(index) % size, int(index) % size + 1)


def _about_mean(
    x: Floats, eps: float, feature: int | None, step: int | None
) -> tuple[Floats, Floats]:
    table = x.reshape(len(x), -1)
    steps, features = only(step, len(table), "step"), only(feature, table.shape[1], "feature")
    radius = np.zeros_like(table)
    radius[steps, features] = eps * np.abs(table.mean(axis=0))[features]
    return x - radius.reshape(x.shape), x + radius.reshape(x.shape)


class _BoxKind(Perturbation):
    """A kind whose set is a box, and so is given by its two sides."""

    @abstractmethod
    def _sides(self, x: Floats) -> tuple[Floats, Floats]:
        """Returns the lower and the upper side of the box around the sample x."""

    @np.errstate(over="ignore", invalid="ignore")
    def box(self, x: ArrayLike, sample_rate: int | None = None) -> Box:
        return self._finite_box(*self._sides(np.asarray(x, np.float64)))


@dataclass(frozen=True)
class SFSI(_BoxKind):
    """Single feature, single instance: one value moves by ε·|its feature's mean over time|.

    `feature` and `step` count from 0, or if negative from the end. ε is a fraction: 0.5 is 50%.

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
    feature: int = 0
    step: int = -1

    def _sides(self, x: Floats) -> tuple[Floats, Floats]:
        return _about_mean(x, self.eps, self.feature, self.step)


@dataclass(frozen=True)
class SFAI(_BoxKind):
    """Single feature, all instances: one feature moves by ε·|its mean over time| at every step.

    `feature` counts from 0, or if negative from the end. ε is a fraction: 0.5 is 50%.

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
    feature: int = 0

    def _sides(self, x: Floats) -> tuple[Floats, Floats]:
        return _about_mean(x, self.eps, self.feature, None)


@dataclass(frozen=True)
class MFSI(_BoxKind):
    """Multi-feature, single instance: at one step, each feature moves by ε·|its mean over time|.

    `step` counts from 0, or if negative from the end. ε is a fraction: 0.5 is 50%.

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

    def _sides(self, x: Floats) -> tuple[Floats, Floats]:
        return _about_mean(x, self.eps, None, self.step)


@dataclass(frozen=True)
class MFAI(_BoxKind):
    """Multi-feature, all instances: every value moves by ε·|its feature's mean over time|.

    ε is a fraction: 0.5 is 50%.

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

    def _sides(self, x: Floats) -> tuple[Floats, Floats]:
        return _about_mean(x, self.eps, None, None)


@dataclass(frozen=True)
class _Ball(_BoxKind):
    eps: float
    _: KW_ONLY
    clip: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.clip is not None:
            if np.shape(self.clip) != (2,) or not self.clip[0] <= self.clip[1]:
                raise InputError(f"clip must be (low, high) with low ≤ high, not {self.clip}")
            object.__setattr__(self, "clip", (float(self.clip[0]), float(self.clip[1])))

    def radius(self, x: Array) -> float:
        """How far each value of the sample x may move."""
        return self.eps

    def _sides(self, x: Floats) -> tuple[Floats, Floats]:
        radius = self.radius(x)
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
        redefined = type(self).box is not _BoxKind.box
        if signal is sample.clean or self.clip is None or redefined:
            return super().disturb(signal, sample)
        self.box(sample.x)  # refuses a sample outside the limits
        radius = self.radius(sample.x) * (1 + gamma(64))  # 10^(ε/20) errs by a few dozen UNIT
        return signal.noisy(-radius, radius, name=f"{self.name} noise", clip=self.clip)


@dataclass(frozen=True)
class Linf(_Ball):
    """Every value moves by at most ε, and stays within `clip` = (low, high) if that is given.

    >>> Linf(0.25, clip=(0, 1)).box([0.5, 1.0]).upper.tolist()
    [0.75, 1.0]
    """

    name = "linf"
    description = Description(definition="each value moves by up to ε", guess=0.01, flags=(_CLIP,))


@dataclass(frozen=True)
class Decibel(_Ball):
    """Every value moves by at most max|x|·10^(ε/20): noise ε decibels from the clip's peak.

    Values stay within `clip` = (low, high), if that is given.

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

    def radius(self, x: Array) -> float:
        return float(np.abs(x).max()) * math.pow(10.0, self.eps / 20)


@dataclass(frozen=True, eq=False)
class UserBox(_BoxKind):
    """Your own bounds, which broadcast against the sample and must contain it.

    With `relative`, they are offsets from the sample. An ε other than 1 scales the box about the
    sample.

    >>> UserBox([0, -1], [2, 0], relative=True).box([[5, 5]]).upper.tolist()
    [[7.0, 5.0]]
    """

    name = "box"
    description = Description(
        definition="the sample lies anywhere in the given box, scaled by ε",
        axis="ε (scale of the box)",
        guess=1.0,
        default=1.0,
        flags=(_BOX, RELATIVE),
    )
    lower: ArrayLike
    upper: ArrayLike
    _: KW_ONLY
    relative: bool = False
    eps: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            ends = np.array(np.broadcast_arrays(self.lower, self.upper), np.float64)
        except ValueError as error:
            raise InputError(f"the box's bounds must be numbers of one shape: {error}") from None
        box = Box(*ends)
        object.__setattr__(self, "lower", box.lower)
        object.__setattr__(self, "upper", box.upper)

    @cached_property
    def _worded(self) -> dict[str, str]:
        ends = np.array([self.lower, self.upper])
        both = f"{'offsets' if self.relative else 'bounds'}={digest(ends)}"
        return {"lower": both, "upper": "", "relative": ""}

    def _sides(self, x: Floats) -> tuple[Floats, Floats]:
        try:
            lower, upper = (np.broadcast_to(end, x.shape) for end in (self.lower, self.upper))
        except ValueError:
            raise InputError(
                f"the box has shape {np.shape(self.lower)}, but the sample has shape {x.shape}"
            ) from None
        origin = 0.0 if self.relative else x
        if (lower > origin).any() or (upper < origin).any():
            raise InputError("the box does not contain the sample; widen it")
        if self.eps == 1 and not self.relative:
            return lower, upper
        return x + self.eps * (lower - origin), x + self.eps * (upper - origin)
