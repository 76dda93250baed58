"""What every kind of perturbation is, and how kinds are chained."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from abc import ABC
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Number, Real
from os import PathLike
from types import FunctionType
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Floats
from starreach.base.errors import InputError, UnsupportedError
from starreach.base.rounding import down, gamma, up
from starreach.perturbations.description import Description
from starreach.perturbations.signal import Signal
from starreach.sets.box import Box

MOST_COMBINATIONS = 100_000


@dataclass(frozen=True, eq=False)
class Sample:
    """The clean sample in float64, [time, feature] or [samples], and any sample rate in Hz.

    A perturbation's `disturb` gets one, and takes its levels from `x`, whatever came before it in a
    chain.

    >>> sample = Sample([[1.0, 2.0], [3.0, 4.0]])
    >>> (sample.x * sample.along_time([0, 1])).tolist()
    [[0.0, 0.0], [3.0, 4.0]]
    """

    x: Floats
    rate: int | None = None
    #: Only a box around the set is wanted, so with no rate one that holds at every rate will do.
    any_rate: bool = False
    #: The model takes the clip as one step of many features, and so do the kinds that are boxes.
    as_row: bool = False
    #: Nothing says that this row is audio, so `bias` and `scale` take each value for a feature.
    tabular: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "x", np.asarray(self.x, np.float64))

    @property
    def is_audio(self) -> bool:
        return self.x.ndim == 1 or (self.rate is not None and len(self.x) > self.x.shape[1])

    @cached_property
    def clean(self) -> Signal:
        return Signal.of(self.x)

    def along_time(self, values: ArrayLike) -> Floats:
        """One value for each step, shaped to broadcast against the sample."""
        return np.asarray(values, np.float64).reshape(-1, *[1] * (self.x.ndim - 1))


def digest(*arrays: Floats) -> str:
    """A short name for the content of arrays, for `options`."""
    content = b"".join(str(array.shape).encode() + array.tobytes() for array in arrays)
    return hashlib.sha256(content).hexdigest()[:12]


def _is_plain(value: object) -> bool:
    """Whether its text tells it from other values. That of an array leaves most of it out."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, Number | np.generic | str | PathLike | FunctionType)


class Perturbation(ABC):
    """A set of inputs around each sample, which grows with `eps`.

    A kind of your own is a frozen dataclass with a `name`, the field `eps`, and either `disturb`
    or `box`. Its `description` says how ε reads.

    >>> import starreach as sr
    >>> sr.Linf(0.5).scaled(2).eps, sr.Linf(0.5).at(0.1).eps
    (1.0, 0.1)
    >>> sr.Scale(0.5).then(sr.Bias(1)).box([[2.0]]).upper.round(9).tolist()
    [[4.0]]
    """

    name: ClassVar[str]
    description: ClassVar[Description] = Description()
    eps: float

    def __post_init__(self) -> None:
        if not isinstance(self.eps, Real) or not math.isfinite(self.eps):
            raise InputError(f"eps of {self.name} must be a finite number, not {self.eps!r}")
        object.__setattr__(self, "eps", float(self.eps) + 0.0)  # −0 and 0 are one ε
        self._check_eps()

    def _check_eps(self) -> None:
        about = described(self)
        if self.eps < 0 and not about.level:
            raise InputError(f"eps of {self.name} is negative ({self.eps:g}); give 0 or more")
        if self.eps > about.highest:
            raise InputError(
                f"eps of {self.name} is {self.eps:g}; give at most {about.text(about.highest)}"
            )
        if about.whole and self.eps % 1:
            raise InputError(f"eps of {self.name} must be a whole number, not {self.eps:g}")

    def disturb(self, signal: Signal, sample: Sample) -> Signal | Iterable[Signal]:
        """What becomes of `signal`: one signal, or each of several. Levels come from `sample`.

        By default it gets the noise that `box` allows around the clean sample.
        """
        x = sample.x
        box = self.box(x[None] if sample.as_row else x)
        if sample.as_row:
            box = Box(box.lower[0], box.upper[0])
        low, high = box.lower - x, box.upper - x
        if signal is sample.clean:
            low, high = np.where(low, down(low), 0.0), np.where(high, up(high), 0.0)
            return replace(signal.noisy(low, high, name=f"{self.name} noise"), given=box)
        # The box's sides were rounded once, and their offsets once more.
        slack = gamma(1) * np.maximum(np.abs(box.lower), np.abs(box.upper)) * (low < high)
        return signal.noisy(low - slack, high + slack, name=f"{self.name} noise")

    def combinations(self, sample: Sample) -> int:
        """How many signals `disturb` gives, so that too many are refused at once."""
        return 1

    def signals(self, sample: Sample) -> Iterator[Signal]:
        """The sets whose union is the set around the sample."""
        if self.combinations(sample) > MOST_COMBINATIONS:
            raise UnsupportedError(
                f"{self.name} at eps {self.eps:g} has more combinations on {len(sample.x)} steps "
                f"than the limit of {MOST_COMBINATIONS:,}; lower eps"
            )
        return _disturbed(self, sample.clean, sample)

    def _ends(self, x: Floats) -> tuple[Floats, Floats]:
        raise InputError(f"{type(self).__name__} must define disturb or box")

    def box(self, x: ArrayLike, sample_rate: int | None = None) -> Box:
        """A box around the inputs that are allowed in place of the sample x.

        Without `sample_rate`, a kind that depends on it gives a box that holds at every rate.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            if (
                type(self)._ends is not Perturbation._ends
                or type(self).disturb is Perturbation.disturb
            ):
                lower, upper = self._ends(np.asarray(x, np.float64))
            else:
                sample = Sample(np.asarray(x), sample_rate, any_rate=True)
                lower, upper = np.full(sample.x.shape, np.inf), np.full(sample.x.shape, -np.inf)
                for box in map(Signal.box, self.signals(sample)):
                    lower, upper = np.minimum(lower, box.lower), np.maximum(upper, box.upper)
        if not (np.isfinite(lower).all() and np.isfinite(upper).all()):
            raise InputError(f"{self.name} at eps {self.eps:g} gives an infinite set; lower eps")
        return Box(lower, upper)

    def then(self, other: Perturbation) -> Chain:
        """`other`, applied to the result of this one. The chain's ε is that of `other`."""
        if not isinstance(other, Perturbation):
            raise InputError(
                f"then takes a perturbation such as Gain(6) or UserStar(star), not {other!r}"
            )
        parts = (part for p in (self, other) for part in (p.parts if isinstance(p, Chain) else [p]))
        return Chain(tuple(parts))

    def at(self, eps: float) -> Self:
        """The same perturbation at another ε."""
        return dataclasses.replace(self, eps=eps)  # type: ignore[type-var]

    def scaled(self, factor: float) -> Self:
        """The same perturbation with its radius multiplied by `factor`."""
        about = described(self)
        eps = self.eps + 20 * math.log10(factor) if about.level else self.eps * factor
        return self.at(min(round(eps) if about.whole else eps, about.highest))

    @property
    def options(self) -> str:
        """What sets it apart from others of its kind and ε, as in "feature=2 step=0"."""
        # A subclass that keeps its parent's name need not have its parent's set.
        words = [] if "name" in vars(type(self)) else [f"class={type(self).__name__}"]
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            if field.init and field.name != "eps":
                words.append(self._option(field))
        return " ".join(filter(None, words))

    def _option(self, field: dataclasses.Field[Any]) -> str:
        if (worded := self._worded.get(field.name)) is not None:
            return worded
        if isinstance(value := getattr(self, field.name), np.ndarray):
            return f"{field.name}={digest(value)}"
        if _is_plain(value):
            return f"{field.name}={value}" if value != field.default else ""
        import joblib

        # Once, since an object's caches would change its hash.
        return self._worded.setdefault(field.name, f"{field.name}={joblib.hash(value)[:12]}")

    @cached_property
    def _worded(self) -> dict[str, str]:
        """By field: the words in `options`, where they are not just its name and value."""
        return {}


def described(kind: Perturbation | type[Perturbation]) -> Description:
    """Its `description`, unless a subclass uses that name for something else."""
    return kind.description if isinstance(kind.description, Description) else Description()


def _disturbed(kind: Perturbation, signal: Signal, sample: Sample) -> Iterator[Signal]:
    if described(kind).audio and not sample.is_audio:
        raise InputError(
            f"{kind.name} disturbs audio, but the sample is a sequence of features, of shape "
            f"{list(sample.x.shape)}; give waveforms, with any front end in the model"
        )
    with np.errstate(over="ignore", invalid="ignore"):
        result = kind.disturb(signal, sample)
    for each in result if isinstance(result, Iterable) else [result]:
        if not isinstance(each, Signal) or each.shape != sample.x.shape:
            raise InputError(f"disturb of {kind.name} must give signals of the sample's shape")
        yield each


@dataclass(frozen=True)
class Chain(Perturbation):
    """Perturbations one after another, as `then` makes them.

    >>> from starreach import Gain, Hum
    >>> chain = Gain(6).then(Hum(-20))
    >>> chain.name, chain.options, chain.eps
    ('gain+hum', 'gain 6 dB, then hum', -20.0)
    """

    parts: tuple[Perturbation, ...]

    def __post_init__(self) -> None:
        about = replace(
            described(self.parts[-1]),
            title="",  # the options say it all
            flags=(),
            audio=any(described(part).audio for part in self.parts),
            by_feature=any(described(part).by_feature for part in self.parts),
        )
        object.__setattr__(self, "name", "+".join(part.name for part in self.parts))
        object.__setattr__(self, "description", about)
        object.__setattr__(self, "eps", self.parts[-1].eps)

    def disturb(self, signal: Signal, sample: Sample) -> Iterator[Signal]:
        def onward(signal: Signal, parts: tuple[Perturbation, ...]) -> Iterator[Signal]:
            for each in _disturbed(parts[0], signal, sample):
                yield from onward(each, parts[1:]) if parts[1:] else [each]

        return onward(signal, self.parts)

    def combinations(self, sample: Sample) -> int:
        return math.prod(part.combinations(sample) for part in self.parts)

    def at(self, eps: float) -> Self:
        return replace(self, parts=(*self.parts[:-1], self.parts[-1].at(eps)))

    def scaled(self, factor: float) -> Self:
        return replace(self, parts=(*self.parts[:-1], self.parts[-1].scaled(factor)))

    @property
    def options(self) -> str:
        sizes = [described(part).text(part.eps, 17) for part in self.parts[:-1]]
        words = zip(self.parts, [*sizes, ""], strict=True)
        return ", then ".join(
            " ".join(filter(None, [part.name, size, part.options])) for part, size in words
        )
