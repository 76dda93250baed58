"""How a sample may be disturbed. Each kind turns a sample into a box around it.

A sample is an array [time, feature], or [samples] for audio. The ends of a box are rounded to the
nearest float64, so it holds every floating-point input of the real set. Boxes grow with ε.
"""

import dataclasses
import hashlib
import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError
from starreach.specs.box import Box


class Perturbation(ABC):
    """A set of inputs around each sample, whose size is `eps`."""

    name: ClassVar[str]
    eps: float

    def __post_init__(self) -> None:
        if not isinstance(self.eps, Real) or not math.isfinite(self.eps):
            raise InputError(f"eps of {self.name} must be a finite number, not {self.eps!r}")
        object.__setattr__(self, "eps", float(self.eps) + 0.0)  # −0 and 0 are one ε
        self._check_eps()

    def _check_eps(self) -> None:
        if self.eps < 0:
            raise InputError(f"eps of {self.name} is negative ({self.eps:g}); give 0 or more")

    @abstractmethod
    def _ends(self, x: Floats) -> tuple[Floats, Floats]: ...

    def box(self, x: ArrayLike) -> Box:
        """The inputs that this perturbation allows in place of the sample x."""
        with np.errstate(over="ignore", invalid="ignore"):
            lower, upper = self._ends(np.asarray(x, np.float64))
        if not (np.isfinite(lower).all() and np.isfinite(upper).all()):
            raise InputError(f"{self.name} at eps {self.eps:g} gives an infinite set; lower eps")
        return Box(lower, upper)

    def at(self, eps: float) -> Self:
        """The same perturbation at another ε."""
        return dataclasses.replace(self, eps=eps)  # type: ignore[type-var]

    def scaled(self, factor: float) -> Self:
        """The same perturbation with its radius multiplied by `factor`."""
        return self.at(self.eps * factor)

    @property
    def options(self) -> str:
        """What sets it apart from others of its kind and ε, as in "feature=2 step=0"."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        values = [(field, getattr(self, field.name)) for field in fields if field.kw_only]
        return " ".join(f"{field.name}={v}" for field, v in values if v != field.default)


def _only(index: int | None, size: int, what: str) -> slice:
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
    steps, features = _only(step, len(table), "step"), _only(feature, table.shape[1], "feature")
    radius = np.zeros_like(table)
    radius[steps, features] = eps * np.abs(table.mean(axis=0))[features]
    return x - radius.reshape(x.shape), x + radius.reshape(x.shape)


@dataclass(frozen=True)
class SFSI(Perturbation):
    """Single feature, single instance: one value moves by ε·|its feature's mean over time|.

    >>> SFSI(0.5).box([[1, 8], [3, 8]]).upper.tolist()
    [[1.0, 8.0], [4.0, 8.0]]
    """

    name = "sfsi"
    eps: float
    _: KW_ONLY
    feature: int = 0
    step: int = -1

    def _ends(self, x: Floats) -> tuple[Floats, Floats]:
        return _about_mean(x, self.eps, self.feature, self.step)


@dataclass(frozen=True)
class SFAI(Perturbation):
    """Single feature, all instances: one feature moves by ε·|its mean over time| at every step.

    >>> SFAI(0.5, feature=1).box([[1, 8], [3, 8]]).upper.tolist()
    [[1.0, 12.0], [3.0, 12.0]]
    """

    name = "sfai"
    eps: float
    _: KW_ONLY
    feature: int = 0

    def _ends(self, x: Floats) -> tuple[Floats, Floats]:
        return _about_mean(x, self.eps, self.feature, None)


@dataclass(frozen=True)
class MFSI(Perturbation):
    """Multi-feature, single instance: at one step, each feature moves by ε·|its mean over time|.

    >>> MFSI(0.5).box([[1, 8], [3, 8]]).upper.tolist()
    [[1.0, 8.0], [4.0, 12.0]]
    """

    name = "mfsi"
    eps: float
    _: KW_ONLY
    step: int = -1

    def _ends(self, x: Floats) -> tuple[Floats, Floats]:
        return _about_mean(x, self.eps, None, self.step)


@dataclass(frozen=True)
class MFAI(Perturbation):
    """Multi-feature, all instances: every value moves by ε·|its feature's mean over time|.

    >>> MFAI(0.5).box([[1, 8], [3, 8]]).upper.tolist()
    [[2.0, 12.0], [4.0, 12.0]]
    """

    name = "mfai"
    eps: float

    def _ends(self, x: Floats) -> tuple[Floats, Floats]:
        return _about_mean(x, self.eps, None, None)


@dataclass(frozen=True)
class _Ball(Perturbation):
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

    def _ends(self, x: Floats) -> tuple[Floats, Floats]:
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


@dataclass(frozen=True)
class Linf(_Ball):
    """Every value moves by at most ε, and stays within `clip` = (low, high) if that is given.

    >>> Linf(0.25, clip=(0, 1)).box([0.5, 1.0]).upper.tolist()
    [0.75, 1.0]
    """

    name = "linf"


@dataclass(frozen=True)
class Decibel(_Ball):
    """Every value moves by at most max|x|·10^(ε/20): noise ε decibels from the clip's peak.

    >>> Decibel(-20).box([0.0, -0.5]).upper.tolist()
    [0.05, -0.45]
    """

    name = "db"

    def _check_eps(self) -> None:
        if self.eps > 0:
            raise InputError(
                f"eps of db is {self.eps:g}, louder than the clip; noise under its peak is "
                f"negative, as in {-self.eps:g}"
            )

    def radius(self, x: Array) -> float:
        return float(np.abs(x).max()) * math.pow(10.0, self.eps / 20)

    def scaled(self, factor: float) -> Self:
        return self.at(min(self.eps + 20 * math.log10(factor), 0.0))


@dataclass(frozen=True, eq=False)
class UserBox(Perturbation):
    """Your own bounds, which broadcast against the sample and must contain it.

    With `relative`, they are offsets from the sample. An ε other than 1 scales the box about the
    sample.

    >>> UserBox([0, -1], [2, 0], relative=True).box([[5, 5]]).upper.tolist()
    [[7.0, 5.0]]
    """

    name = "box"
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

    @property
    def options(self) -> str:
        ends = np.array([self.lower, self.upper])
        digest = hashlib.sha256(str(ends.shape).encode() + ends.tobytes()).hexdigest()[:12]
        return f"{'offsets' if self.relative else 'bounds'}={digest}"

    def _ends(self, x: Floats) -> tuple[Floats, Floats]:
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


KINDS: dict[str, type[Perturbation]] = {
    kind.name: kind for kind in (SFSI, SFAI, MFSI, MFAI, Linf, Decibel, UserBox)
}
#: The kinds whose ε is a fraction of the mean, and so reads as a percentage.
FRACTIONS = ("sfsi", "sfai", "mfsi", "mfai")
