"""The base class of every kind of perturbation, and chains of kinds.

A `Perturbation` turns a `Sample` into one or more `Signal`s, whose union is the set of inputs. It
also says which set it is: in `options` for the key of a row, in `identity` for a claim, and in
`sentence` for a reader. `bound` fixes what depends on the data set as a whole, such as full scale.
"""

from __future__ import annotations

import copy
import dataclasses
import math
from abc import ABC
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Number, Real
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from cachetools import LRUCache
from numpy.typing import ArrayLike

from starreach.base import spool
from starreach.base.arrays import Array, Floats, Ints
from starreach.base.errors import InputError, UnsupportedError
from starreach.base.reading import real_array
from starreach.base.rounding import down, gamma, up
from starreach.perturbations.description import Description
from starreach.perturbations.identity import content_digest, digest
from starreach.perturbations.signal import Signal
from starreach.perturbations.whole import WholeSample
from starreach.sets.box import Box

if TYPE_CHECKING:
    from starreach.sets.star import Star, StarUnion

MOST_COMBINATIONS = 100_000
#: The most values of a long recording for a kind that needs all of them at once.
MOST_AT_ONCE = 2**23


@dataclass(frozen=True, eq=False)
class Sample:
    """The clean sample that a perturbation disturbs.

    A kind takes its levels from the clean sample, whatever came before it in a chain. `x` is all
    of that sample, unless the kind states its `overlap`: then it may be an excerpt of a long one.

    Attributes:
        x: The values in float64, [time, feature] or [samples].
        rate: The sample rate in Hz, if there is one.
        any_rate: Only a box around the set is wanted, so with no rate it holds at every rate.
        as_row: The model takes the clip as one step of many features, as do kinds that are boxes.
        tabular: Each value of this row is a feature of its own for `bias` and `scale`.
        series: The sample has one axis, but neither a rate nor an audio kind makes it a waveform.
        start: The step of the whole sample at which `x` starts.
        part_of: That whole sample, if `x` is an excerpt.
        kept: The steps of `x` that the set is wanted for. The others are only their overlap.

    Example:
        >>> sample = Sample([[1.0, 2.0], [3.0, 4.0]])
        >>> (sample.x * sample.along_time([0, 1])).tolist()
        [[0.0, 0.0], [3.0, 4.0]]
    """

    x: Floats
    rate: int | None = None
    any_rate: bool = False
    as_row: bool = False
    tabular: bool = False
    series: bool = False
    start: int = 0
    part_of: WholeSample | None = None
    kept: slice | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "x", np.asarray(self.x, np.float64))

    @property
    def is_audio(self) -> bool:
        """Whether the sample may be a waveform, so that the audio kinds apply to it."""
        return self.x.ndim == 1 or (self.rate is not None and self.whole.length > self.x.shape[1])

    @cached_property
    def whole(self) -> WholeSample:
        """The whole sample's length, and the levels that are measured on it."""
        return self.part_of or WholeSample(self.x)

    @property
    def steps(self) -> Ints:
        """The position of each step of `x` in the whole sample."""
        return self.start + np.arange(len(self.x))

    @cached_property
    def clean(self) -> Signal:
        """The sample as a signal to which nothing has been done."""
        return Signal.of(self.x)

    def along_time(self, values: ArrayLike) -> Floats:
        """Shapes one value for each step so that it broadcasts against the sample."""
        return np.asarray(values, np.float64).reshape(-1, *[1] * (self.x.ndim - 1))


def _is_plain(value: object) -> bool:
    """Whether a value's text tells it from other values. That of an array leaves most of it out."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, Number | np.generic | str | PathLike)


def _default_full_scale(clips: Iterable[Array]) -> float:
    return 1.0 if all(spool.peak(clip) <= 1 for clip in clips) else math.inf


#: A set that needs the whole sample is made once for all the excerpts that are cut from it.
_last_whole_set: LRUCache[object, tuple[object, list[Signal]]] = LRUCache(1)


class _Binding(NamedTuple):
    """What `bound` has fixed. It holds at every ε, and is the same in every worker."""

    full_scale: float
    options: str
    #: The level that was asked for, if it is not the default.
    given: float | None


class Perturbation(ABC):
    """A set of inputs around each sample, which grows with `eps`.

    A kind of your own is a frozen dataclass with a `name`, the field `eps`, and either `disturb`
    or `box`. Its `description` says how ε reads.

    Example:
        >>> import starreach as sr
        >>> sr.Linf(0.5).scaled(2).eps, sr.Linf(0.5).at(0.1).eps
        (1.0, 0.1)
        >>> sr.Scale(0.5).then(sr.Bias(1)).box([[2.0]]).upper.round(9).tolist()
        [[4.0]]
    """

    name: ClassVar[str]
    description: ClassVar[Description] = Description()
    eps: float
    _binding: _Binding | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.description, Description):
            raise InputError(f"the description of {self.name} must be a starreach.Description")
        if not isinstance(self.eps, Real) or not math.isfinite(self.eps):
            raise InputError(f"eps of {self.name} must be a finite number, not {self.eps!r}")
        object.__setattr__(self, "eps", float(self.eps) + 0.0)  # −0 and 0 are one ε
        self._check_eps()

    def _check_eps(self) -> None:
        about = self.description
        if self.eps < 0 and not about.level:
            raise InputError(f"eps of {self.name} is negative ({self.eps:g}); give 0 or more")
        if self.eps > about.highest:
            raise InputError(
                f"eps of {self.name} is {self.eps:g}; give at most {about.text(about.highest)}"
            )
        if about.whole and self.eps % 1:
            raise InputError(f"eps of {self.name} must be a whole number, not {self.eps:g}")

    def disturb(self, signal: Signal, sample: Sample) -> Signal | Iterable[Signal]:
        """Applies the perturbation. By default it adds the noise that `box` allows.

        Args:
            signal: The result of the chain so far, in the sample's shape.
            sample: The clean sample, from which levels such as an RMS are taken.

        Returns:
            One signal, or one for each case of a finite kind.
        """
        x, box = sample.x, self._box_around(sample)
        low, high = box.lower - x, box.upper - x
        if signal is sample.clean:
            low, high = np.where(low, down(low), 0.0), np.where(high, up(high), 0.0)
            return replace(signal.noisy(low, high, name=f"{self.name} noise"), given=box)
        # The box's sides were rounded once, and their offsets once more.
        slack = gamma(1) * np.maximum(np.abs(box.lower), np.abs(box.upper)) * (low < high)
        return signal.noisy(low - slack, high + slack, name=f"{self.name} noise")

    def _box_around(self, sample: Sample) -> Box:
        box = self.box(sample.x[None] if sample.as_row else sample.x)
        return Box(box.lower[0], box.upper[0]) if sample.as_row else box

    def overlap(self, rate: int | None) -> tuple[int, int] | None:
        """Says how many steps before and after a step go into its disturbed value.

        A kind that states this is given excerpts of a long recording, and must then take its
        levels from `sample.whole` and its times from `sample.steps`. None, the default, means that
        it needs the whole sample at once.
        """
        return None

    def total_overlap(self, rate: int | None) -> tuple[int, int] | None:
        """Adds up the `overlap` of the kinds in a chain, or gives None if any has none."""
        before = after = 0
        for kind in _kinds(self):
            # A user's subclass may disturb in another way than the class whose overlap it inherits.
            stated = "overlap" in vars(type(kind)) or type(kind).__module__.startswith("starreach.")
            if not (stated and (overlap := kind.overlap(rate))):
                return None
            before, after = before + overlap[0], after + overlap[1]
        return before, after

    def excerpt(self, whole: WholeSample, rate: int | None, start: int, stop: int) -> Sample:
        """Returns the sample whose `signals` are the whole one's set, cut to these steps."""
        before, after = self.total_overlap(rate) or (whole.length, whole.length)
        if (size := (before + after) * whole.size // whole.length) > 2 * MOST_AT_ONCE:
            raise UnsupportedError(
                f"{self.name} needs {size // 2:,} values of the recording at once, and the "
                f"limit is {MOST_AT_ONCE:,}; divide the recording"
            )
        first = max(start - before, 0)
        x, kept = whole.excerpt(first, stop + after), slice(start - first, stop - first)
        return Sample(x, rate, start=first, part_of=whole, kept=kept)

    def combinations(self, sample: Sample) -> int:
        """Counts the signals that `disturb` gives, so that too many are refused at once."""
        return 1

    def coverage(self, sample: Sample) -> str:
        """Says, for a row's note, what the set covers where that depends on the sample."""
        return ""

    def signals(self, sample: Sample) -> Iterator[Signal]:
        """Yields the sets whose union is the set around the sample.

        Raises:
            UnsupportedError: There are more than `MOST_COMBINATIONS` of them.
        """
        if self.combinations(sample) > MOST_COMBINATIONS:
            raise UnsupportedError(
                f"{self.name} at eps {self.eps:g} has more combinations on {sample.whole.length} "
                f"steps than the limit of {MOST_COMBINATIONS:,}; lower eps"
            )
        level = self._binding.full_scale if self._binding else _default_full_scale([sample.x])
        if self._is_on_series([sample.x], sample.rate):
            sample = replace(sample, series=True)
        signals = _applied(_kinds(self), sample.clean, sample, level)
        if (kept := sample.kept) is None:
            return signals
        if len(sample.x) == sample.whole.length and self.combinations(sample) == 1:
            if (key := (id(self), sample.whole.token)) not in _last_whole_set:
                _last_whole_set[key] = self, list(signals)  # Holding `self` keeps its id unique.
            signals = iter(_last_whole_set[key][1])
        return (signal.cropped(kept) for signal in signals)

    def _is_on_series(self, clips: Iterable[Array], rate: int | None) -> bool:
        return rate is None and not self.description.audio and any(c.ndim == 1 for c in clips)

    def box(self, x: ArrayLike, sample_rate: int | None = None) -> Box:
        """Returns a box around the inputs that are allowed in place of a sample.

        Args:
            x: The sample, [time, feature] or [samples].
            sample_rate: In Hz. Without it, the box holds at every rate.
        """
        if type(self).disturb is Perturbation.disturb:
            raise InputError(f"{type(self).__name__} must define disturb or box")
        sample = Sample(np.asarray(x), sample_rate, any_rate=True)
        lower, upper = np.full(sample.x.shape, np.inf), np.full(sample.x.shape, -np.inf)
        for box in map(Signal.box, self.signals(sample)):
            lower, upper = np.minimum(lower, box.lower), np.maximum(upper, box.upper)
        return self._finite_box(lower, upper)

    def star(self, x: ArrayLike, sample_rate: int | None = None) -> Star | StarUnion:
        """Returns the inputs that are allowed in place of a sample, as a set in its shape.

        A kind with several cases, such as `Shift`, gives a union. A set that is no polytope, such
        as a ball, a hum or a product of parameters, gives a star around it.

        Args:
            x: The sample, [time, feature] or [samples], which may have a batch axis of 1.
            sample_rate: In Hz, for the kinds that need it.

        Example:
            >>> import starreach as sr
            >>> biased = sr.Bias(0.5).star([[1.0], [3.0]])
            >>> np.round((biased[1] - biased[0]).bounds(), 9).ravel()
            array([2., 2.])
        """
        from starreach.engines.reach import star_around
        from starreach.perturbations.conversion import input_set
        from starreach.sets.star import StarUnion

        if any(part.name == "weights" for part in _kinds(self)):
            raise InputError("weights disturbs the model, so it gives no set of inputs")
        given = sample = real_array(x, "the sample")
        is_clip = self.description.audio or sample_rate is not None
        while sample.ndim > (1 if is_clip else 2) and len(sample) == 1:
            sample = sample[0]
        if sample.ndim not in (1, 2) or not sample.size:
            raise InputError(
                f"the sample must be [time, feature] or [samples], not {list(given.shape)}"
            )
        sets = [input_set(signal) for signal in self.signals(Sample(sample, sample_rate))]
        stars = [star_around(inputs).reshape(given.shape) for inputs in sets]
        if len(stars) == 1:
            return stars[0]
        curved = (s.realise or s.coefficient_graph or s.ball or s.saturation for s in sets)
        return StarUnion(stars, exact=not any(curved))

    def _finite_box(self, lower: Floats, upper: Floats) -> Box:
        if not (np.isfinite(lower).all() and np.isfinite(upper).all()):
            raise InputError(f"{self.name} at eps {self.eps:g} gives an infinite set; lower eps")
        return Box(lower, upper)

    def then(self, other: Perturbation) -> Chain:
        """Returns the chain that applies `other` to this one's result. Its ε is that of `other`."""
        if not isinstance(other, Perturbation):
            raise InputError(
                f"then takes a perturbation such as Gain(6) or UserStar(star), not {other!r}"
            )
        return Chain((*_kinds(self), *_kinds(other)))

    def at(self, eps: float) -> Self:
        """Returns the same perturbation at another ε."""
        return self._changed(eps=eps)

    def _changed(self, **fields: Any) -> Self:
        other: Self = dataclasses.replace(self, **fields)  # type: ignore[type-var]
        object.__setattr__(other, "_binding", self._binding)
        return other

    def scaled(self, factor: float) -> Self:
        """Returns the same perturbation with its radius multiplied by `factor`."""
        about = self.description
        eps = self.eps + 20 * math.log10(factor) if about.level else self.eps * factor
        return self.at(min(round(eps) if about.whole else eps, about.highest))

    def bound(
        self,
        clips: Sequence[Array],
        rate: int | None = None,
        full_scale: float | None = None,
        feature_names: Sequence[str] | None = None,
    ) -> Self:
        """Returns a copy that is tied to a data set, as `verify`, `radius` and `harden` use it.

        Args:
            clips: All the clean samples, and not only those that are chosen.
            rate: Their sample rate in Hz, if they have one.
            full_scale: The level at which audio saturates, or `inf` for none. By default it is
                any level given before, or else 1 if all the clips lie in [−1, 1], or else none.
            feature_names: The names of the features, for a kind that was given some by name.

        Example:
            >>> import starreach as sr
            >>> gain = sr.Gain(20).bound([np.array([0.5])], full_scale=2)
            >>> gain.options, gain.box([0.5]).upper.tolist()
            ('full_scale=2', [2.0])
        """
        if full_scale is not None and not (isinstance(full_scale, Real) and full_scale > 0):
            raise InputError(f"full_scale must be a number above 0, or inf, not {full_scale!r}")
        full_scale = full_scale or (self._binding.given if self._binding else None)
        result = copy.copy(self._named(feature_names or ()))
        level, words = math.inf, [result._own_options()]
        if self.description.audio:
            level = _default_full_scale(clips) if full_scale is None else float(full_scale)
            words += [f"full_scale={level!r}".removesuffix(".0")] * (level != 1)
        series = self._is_on_series(clips, rate)
        words += dict.fromkeys(part._prepare(rate, series) for part in _kinds(result))
        object.__setattr__(
            result, "_binding", _Binding(level, " ".join(filter(None, words)), full_scale)
        )
        return result

    def _named(self, feature_names: Sequence[str]) -> Self:
        """Returns the same kind with the position of each feature that it knows only by name."""
        return self

    def _prepare(self, rate: int | None, series: bool) -> str:
        """Does the work that all samples share, and returns any option that the data settles.

        The arguments are those of each `Sample`.
        """
        return ""

    @property
    def options(self) -> str:
        """What sets it apart from others of its kind and ε, as in "feature=2 step=0"."""
        return self._binding.options if self._binding else self._own_options()

    def _fields(self) -> list[dataclasses.Field[Any]]:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return [field for field in fields if field.init and field.name != "eps"]

    def _own_options(self) -> str:
        # A subclass that keeps its parent's name need not have its parent's set.
        words = [] if "name" in vars(type(self)) else [f"class={type(self).__name__}"]
        words += map(self._option, self._fields())
        if code := self._code():
            words.append(f"code={code[:12]}")
        return " ".join(filter(None, words))

    def _option(self, field: dataclasses.Field[Any]) -> str:
        if (worded := self._worded.get(field.name)) is not None:
            return worded
        if isinstance(value := getattr(self, field.name), np.ndarray):
            return f"{field.name}={digest(value)}"
        if _is_plain(value):
            return f"{field.name}={value}" if value != field.default else ""
        return f"{field.name}={content_digest(value)[:12]}"

    @cached_property
    def _worded(self) -> dict[str, str]:
        """By field: the words in `options`, where they are not just its name and value."""
        return {}

    def _code(self) -> str:
        """Returns the digest of a user's kind with all that it reads, or "" for a built-in one."""
        if (package := type(self).__module__.partition(".")[0]) == "starreach":
            return ""
        values = [getattr(self, field.name) for field in self._fields()]
        return content_digest([type(self), values], package)

    def identity(self) -> dict[str, Any]:
        """Returns all that the set depends on besides the sample and ε, in types that JSON has.

        Every field is there, also at its default. Arrays and recordings enter by their SHA-256,
        and so does the code of a user's kind.

        Example:
            >>> import starreach as sr
            >>> sr.Hum(-20).identity()["parts"]
            [{'hz': [50.0], 'kind': 'hum'}]
        """
        parts = [part._record() for part in _kinds(self)]
        for record, part in zip(parts[:-1], _kinds(self), strict=False):
            record["eps"] = part.eps
        level = repr(self._binding.full_scale if self._binding else 1.0)
        audio = {"full_scale": level} if self.description.audio else {}
        return {"kind": self.name, "options": self.options, "parts": parts, **audio}

    def _record(self) -> dict[str, Any]:
        record = {field.name: _recorded(getattr(self, field.name)) for field in self._fields()}
        return record | {"kind": self.name} | ({"code": code} if (code := self._code()) else {})

    def sentence(self, sizes: Sequence[float] | None = None) -> str:
        """Says in plain words what the set is.

        Args:
            sizes: The values of ε to name, by default its own. With none, as for a radius, the
                sentence speaks of "ε".

        Example:
            >>> import starreach as sr
            >>> print(sr.Gain(6).then(sr.Hum(-20)).sentence())  # doctest: +NORMALIZE_WHITESPACE
            The clip is louder or quieter by up to 6 dB; then a hum of any phase is added at up to
            -20 dB (20 dB SNR), at 50 Hz. Samples saturate at ±1.
        """
        *before, last = _kinds(self)
        clauses = [part._clause([part.eps]) for part in before]
        text = "; then ".join([*clauses, last._clause([self.eps] if sizes is None else sizes)])
        text = f"{text[0].upper()}{text[1:]}."
        if not self.description.audio:
            return text
        if math.isinf(level := self._binding.full_scale if self._binding else 1.0):
            return f"{text} Samples do not saturate."
        audio = [part.name for part in _kinds(self) if part.description.audio]
        when = "" if last.description.audio else f" after {audio[-1]}"
        return f"{text} Samples saturate at ±{level:g}{when}."

    def _clause(self, sizes: Sequence[float]) -> str:
        about = self.description
        size = " or ".join(map(about.reading, sizes)) or "ε"
        definition = about.definition or f"the sample is disturbed by {self.name} of up to ε"
        return ", ".join(filter(None, [definition.replace("ε", size), self._details()]))

    def _details(self) -> str:
        """Puts the kind's fields into words that can follow its definition."""
        values = {field.name: getattr(self, field.name) for field in self._fields()}
        shown = [f"{k} {v}" for k, v in values.items() if v is not None and _is_plain(v)]
        return f"with {' and '.join(shown)}" if shown else ""


def _recorded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_recorded, value))
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else repr(float(value))
    if hasattr(value, "sha256"):
        return {"name": value.name, "sha256": value.sha256}
    return {"sha256": content_digest(value)}


def _kinds(perturbation: Perturbation) -> tuple[Perturbation, ...]:
    """Lists the kinds that are applied in turn: those of a chain, or else the one alone."""
    return perturbation.parts if isinstance(perturbation, Chain) else (perturbation,)


def _applied(
    kinds: Sequence[Perturbation], signal: Signal, sample: Sample, full_scale: float
) -> Iterator[Signal]:
    """Applies the kinds in turn, and saturates the signal after the last audio kind."""
    kind, *rest = kinds
    if kind.description.audio and not sample.is_audio:
        raise InputError(
            f"{kind.name} disturbs audio, but the sample is a sequence of features, of shape "
            f"{list(sample.x.shape)}; give waveforms, with any front end in the model"
        )
    with np.errstate(over="ignore", invalid="ignore"):
        result = kind.disturb(signal, sample)
    for each in result if isinstance(result, Iterable) else [result]:
        if not isinstance(each, Signal) or each.shape != sample.x.shape:
            raise InputError(f"disturb of {kind.name} must give signals of the sample's shape")
        if kind.description.audio and not any(later.description.audio for later in rest):
            each = each.saturated(full_scale)
        yield from _applied(rest, each, sample, full_scale) if rest else [each]


@dataclass(frozen=True)
class Chain(Perturbation):
    """Perturbations one after another, as `then` makes them.

    Example:
        >>> from starreach import Gain, Hum
        >>> chain = Gain(6).then(Hum(-20))
        >>> chain.name, chain.options, chain.eps
        ('gain+hum', 'gain 6 dB, then hum', -20.0)
    """

    parts: tuple[Perturbation, ...]

    def __post_init__(self) -> None:
        about = replace(
            self.parts[-1].description,
            title="",  # The options name every part.
            flags=(),
            audio=any(part.description.audio for part in self.parts),
            by_feature=any(part.description.by_feature for part in self.parts),
        )
        object.__setattr__(self, "name", "+".join(part.name for part in self.parts))
        object.__setattr__(self, "description", about)
        object.__setattr__(self, "eps", self.parts[-1].eps)

    def disturb(self, signal: Signal, sample: Sample) -> Iterator[Signal]:
        return _applied(self.parts, signal, sample, math.inf)

    def combinations(self, sample: Sample) -> int:
        return math.prod(part.combinations(sample) for part in self.parts)

    def coverage(self, sample: Sample) -> str:
        return "; ".join(filter(None, (part.coverage(sample) for part in self.parts)))

    def at(self, eps: float) -> Self:
        return self._changed(parts=(*self.parts[:-1], self.parts[-1].at(eps)))

    def _named(self, feature_names: Sequence[str]) -> Self:
        return self._changed(parts=tuple(part._named(feature_names) for part in self.parts))

    def scaled(self, factor: float) -> Self:
        return self._changed(parts=(*self.parts[:-1], self.parts[-1].scaled(factor)))

    def _own_options(self) -> str:
        sizes = [part.description.text(part.eps, 17) for part in self.parts[:-1]]
        return ", then ".join(
            " ".join(filter(None, [part.name, size, part._own_options()]))
            for part, size in zip(self.parts, [*sizes, ""], strict=True)
        )
