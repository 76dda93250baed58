"""Disturbances that people can hear. Each has a few parameters, however long the clip is.

These kinds are linear in the signal. Their descriptions are marked `audio`, so the signal saturates
at full scale after the last of them in a chain.
"""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from starreach.base import spool
from starreach.base.arrays import Floats
from starreach.base.audio import Audio, read_audio
from starreach.base.errors import InputError
from starreach.base.rounding import LIBM, UNIT, down, gamma, up
from starreach.perturbations.base import Perturbation, Sample
from starreach.perturbations.description import Description, Flag, amplitude, in_decibels
from starreach.perturbations.identity import content_digest, digest
from starreach.perturbations.signal import Parameter, Phasor, Signal, fft_length, filter_error
from starreach.perturbations.whole import WholeSample, rms

#: The largest ε in decibels: a million times the amplitude, which no recording spans.
_LOUDEST = 120.0
#: An added sound is split on a logarithmic scale down to this share of the clip's level, as it
#: drowns the clip's quiet frames long before it is heard.
QUIET = 3e-4
#: The most stretches of a recording that `mix` tries by default.
MOST_STRETCHES = 8
_FACTOR = Description(axis="ε (dB either way)", unit="dB", highest=_LOUDEST, guess=3.0, audio=True)
_ADDED = replace(_FACTOR, axis="ε (dB from the clip's level)", level=True, snr=True, guess=-30.0)


def _list_flag(name: str, metavar: str, text: str, required: bool = True) -> Flag:
    parsing = {"nargs": "+", "action": "extend", "metavar": metavar, "help": text}
    return Flag(name, parsing | {"type": str if metavar == "FILE" else float}, required=required)


def _numbers(given: Any) -> list[float]:
    """Sorts one number or several. Anything else gives an empty list."""
    try:
        return [float(value) + 0.0 for value in np.sort(np.asarray(given, np.float64).ravel())]
    except (TypeError, ValueError):
        return []


def _positive(given: Any, what: str) -> tuple[float, ...]:
    values = _numbers(given)
    if not (values and all(0 < value < math.inf for value in values)):
        raise InputError(f"{what} must be one or more numbers above 0, not {given!r}")
    return tuple(values)


def _listed(values: Any, separator: str = ",") -> str:
    return separator.join(repr(value).removesuffix(".0") for value in values)


def _rate(kind: Perturbation, sample: Sample, hertz: Sequence[float] = ()) -> int | None:
    """Returns the sample rate, or None where a box that holds at every rate is wanted."""
    if sample.rate is None and not sample.any_rate:
        raise InputError(f"{kind.name} needs the clips' sample rate; give `sample_rate=`")
    if sample.rate is not None and 2 * max(hertz, default=0) > sample.rate:
        raise InputError(
            f"{kind.name} at {max(hertz):g} Hz is above half the sample rate of {sample.rate} Hz"
        )
    return sample.rate


def _peak(signal: Signal) -> Floats:
    box = signal.box()
    return np.maximum(-box.lower, box.upper)


def _within(signal: Signal, radius: Floats | float) -> Signal:
    """Adds box noise in place of a disturbance whose shape depends on an unknown sample rate."""
    radius = radius * (1 + gamma(signal.low.size + 16))
    return signal.noisy(-radius, radius)


@dataclass(frozen=True)
class Gain(Perturbation):
    """g·x, with |20·log₁₀ g| ≤ ε: the clip is louder or quieter by up to ε decibels.

    Like every audio kind it saturates at full scale, which is ±1 for clips within that range.

    Example:
        >>> Gain(20).box([0.05, 0.5, -1.0]).upper.round(9).tolist()
        [0.5, 1.0, -0.1]
    """

    name = "gain"
    description = replace(_FACTOR, definition="the clip is louder or quieter by up to ε")
    eps: float

    def overlap(self, rate: int | None) -> tuple[int, int] | None:
        return 0, 0

    def disturb(self, signal: Signal, sample: Sample) -> Signal:
        low, high = amplitude(-self.eps)[0], amplitude(self.eps)[1]
        gain = Parameter("gain", low, high, unit="dB", shown=in_decibels, knee=low / 16)
        return signal.times(gain)


@dataclass(frozen=True, eq=False)
class Recording:
    """A background or an impulse response. It is read, hashed and resampled once for all clips.

    Attributes:
        name: The file's name, or what messages call an array.
        samples: The mono waveform in float64.
        rate: The file's sample rate in Hz. An array has none, and is taken to have the clips'.
    """

    name: str
    samples: Floats = field(repr=False)
    rate: int | None
    _resampled: dict[int, Floats] = field(default_factory=dict, repr=False)

    @classmethod
    def listed(cls, given: Any, what: str) -> tuple["Recording", ...]:
        """Reads one file or array, or a list of them. Messages call each `what`."""
        if not isinstance(given, list | tuple) or all(
            isinstance(v, int | float | np.number) for v in given
        ):
            given = [given]
        names = ["recording"] if len(given) == 1 else [f"recording {i}" for i in range(len(given))]
        return tuple(map(partial(cls.read, what=what), given, names))

    @classmethod
    def read(cls, source: Any, name: str, what: str) -> "Recording":
        """Reads an audio file, whose channels are mixed down, or takes an array called `name`."""
        if isinstance(source, Recording):
            return source
        rate = None
        if isinstance(source, str | os.PathLike):
            if not (path := Path(source)).is_file():
                raise InputError(f"there is no {what} file {path}")
            audio = read_audio(path).mono()
            source, rate, name = audio.samples, audio.rate, path.name
        try:
            given = spool.blocks(np.atleast_1d(np.asarray(source).squeeze()))
            samples = spool.spooled(block.astype(float, casting="same_kind") for block in given)
        except (TypeError, ValueError):
            raise InputError(f"the {what} {name} must be an audio file or real numbers") from None
        if samples.ndim > 1 and samples.size:
            raise InputError(
                f"the {what} {name} has {min(samples.shape)} channels; give mono recordings, "
                "several as a list"
            )
        if not math.isfinite(peak := spool.peak(samples)):
            raise InputError(f"the {what} {name} holds a NaN or an infinite value")
        if not peak:
            raise InputError(f"the {what} {name} is silent, so it has no level to scale")
        return cls(name, samples, rate)

    @cached_property
    def sha256(self) -> str:
        return content_digest([self.samples, self.rate])

    def at_rate(self, rate: int | None) -> Floats:
        """Returns the samples at the clips' rate, if that is known."""
        if rate is None or self.rate is None or rate == self.rate:
            return self.samples
        if rate not in self._resampled:
            self._resampled[rate] = Audio(self.samples, self.rate).resampled(rate).samples
        return self._resampled[rate]


def _content(field: str, recordings: Sequence[Recording]) -> str:
    """Words a field of recordings for a row's options: the first files' names, and a digest."""
    files = ",".join(recording.name for recording in recordings[:3] if recording.rate)
    return f"{field}={files}{'@' if files else ''}{digest(*(r.samples for r in recordings))}"


def _names(recordings: Sequence[Recording], conjunction: str) -> str:
    names = conjunction.join(r.name if r.rate else f"the {r.name}" for r in recordings)
    return names + " (in mono, at the clips' rate)" * any(r.rate for r in recordings)


def _looped(track: Floats, start: int, steps: int) -> Floats:
    """Returns so many samples of a track that goes on from its start whenever it ends."""
    start %= len(track)
    head = spool.excerpt(track, start, start + steps)
    rest = steps - len(head)
    return np.concatenate([head, np.resize(spool.excerpt(track, 0, rest), rest)]) if rest else head


def _read_offsets(words: list[str]) -> dict[str, Any]:
    try:
        return {"offsets": "all" if [w.lower() for w in words] == ["all"] else [*map(float, words)]}
    except ValueError:
        raise InputError(f"`offsets=` takes seconds or all, not {' '.join(words)}") from None


_OFFSETS = Flag(
    "offsets",
    {
        "nargs": "+",
        "action": "extend",
        "metavar": "SECONDS",
        "help": "where the stretches of the recording start, or all to cover any length "
        f"(default: up to {MOST_STRETCHES}, spread from its start to its end)",
    },
    _read_offsets,
)


@dataclass(frozen=True, eq=False)
class Mix(Perturbation):
    """x + Σ aᵢnᵢ, with 0 ≤ aᵢ ≤ 10^(ε/20): recordings behind the clip, down to an SNR of −ε.

    nᵢ is a stretch of recording i that is as long as the clip, scaled to the clip's RMS. The set
    has one case for each stretch. Several recordings move together, and silent stretches are left
    out. A stretch that runs past the end of its recording goes on from the start.

    Attributes:
        eps: The level of each recording, in decibels from that of the clip.
        noise: An audio file or an array, or a list of them.
        offsets: The starts of the stretches in seconds, or "all" for as many as cover the
            recording. By default up to 8 are spread evenly from its start to its end.

    Example:
        >>> Mix(-20, [3.0, -3.0]).box([0.5, 0.5, -0.5]).upper.round(9).tolist()
        [0.55, 0.5, -0.45]
    """

    name = "mix"
    description = replace(
        _ADDED,
        definition="a background recording is added at up to ε",
        flags=(_list_flag("noise", "FILE", "the background recordings"), _OFFSETS),
    )
    eps: float
    noise: Any
    offsets: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "noise", Recording.listed(self.noise, "noise"))
        if self.offsets is None or (isinstance(self.offsets, str) and self.offsets == "all"):
            return
        seconds = _numbers(self.offsets)
        if not (seconds and all(0 <= start < math.inf for start in seconds)):
            raise InputError(
                f'the offsets of mix must be seconds from 0, or "all", not {self.offsets!r}'
            )
        object.__setattr__(self, "offsets", tuple(dict.fromkeys(seconds)))

    @cached_property
    def _worded(self) -> dict[str, str]:
        starts = _listed(self.offsets) if isinstance(self.offsets, tuple) else self.offsets
        return {
            "noise": _content("noise", self.noise),
            "offsets": f"offsets={starts}" if starts else "",
        }

    def _details(self) -> str:
        where = f"up to {MOST_STRETCHES} stretches spread evenly over"
        if isinstance(self.offsets, tuple):
            where = f"{_listed(self.offsets, ' or ')} s into"
        elif self.offsets:
            where = "as many stretches as cover"
        return f"from {where} {_names(self.noise, ' and ')}"

    def overlap(self, rate: int | None) -> tuple[int, int] | None:
        return 0, 0

    def _prepare(self, rate: int | None, series: bool) -> str:
        for recording in self.noise:
            recording.at_rate(rate)  # Workers then get the resampled recording.
        return ""

    def _starts(self, lengths: list[int], steps: int, rate: int | None) -> Floats:
        """Returns the first sample of each stretch, as [stretch, recording]."""
        if not isinstance(self.offsets, tuple):
            count = -(-max(lengths) // steps)
            count = count if self.offsets else min(count, MOST_STRETCHES)
            return np.linspace(0, np.maximum(np.array(lengths) - steps, 0), count).round()
        if rate is None and any(self.offsets):
            raise InputError("the offsets of mix need the sample rate; give `sample_rate=`")
        starts = np.round(np.array(self.offsets) * (rate or 1))
        if starts[-1] >= max(lengths):
            raise InputError(
                f"the offset {self.offsets[-1]:g} s is past the end of the noise, which lasts "
                f"{max(lengths) / (rate or 1):g} s"
            )
        return np.repeat(starts[:, None], len(lengths), axis=1)

    def _tracks(self, sample: Sample) -> tuple[list[Floats], int | None]:
        rate = sample.rate or next((r.rate for r in self.noise if r.rate), None)
        return [recording.at_rate(rate) for recording in self.noise], rate

    def _stretches(self, sample: Sample) -> list[tuple[str, list[int], list[float]]]:
        """Lists each case that is not silent: its place, and each recording's start and RMS."""
        name = "mix", self.offsets, *(recording.sha256 for recording in self.noise)
        return sample.whole.measured(name, partial(self._measure_stretches, sample))

    def _measure_stretches(self, sample: Sample) -> list[tuple[str, list[int], list[float]]]:
        (tracks, rate), steps = self._tracks(sample), sample.whole.length

        def level(track: Floats, start: int) -> float:
            firsts = range(0, steps, spool.BLOCK)
            return rms(_looped(track, start + k, min(spool.BLOCK, steps - k)) for k in firsts)

        cases = []
        for starts in self._starts([*map(len, tracks)], steps, rate).astype(int).tolist():
            if any(levels := [*map(level, tracks, starts)]):
                places = (f"{s / rate:.6g} s" if rate else f"sample {s}" for s in starts)
                cases.append((" and ".join(dict.fromkeys(places)), starts, levels))
        for i, recording in enumerate(self.noise):
            if not any(levels[i] for *_, levels in cases):
                raise InputError(
                    f"the noise {recording.name} is silent for the clip's {steps} samples in every "
                    'stretch that is tried; choose others with `offsets=`, such as "all"'
                )
        return cases

    def combinations(self, sample: Sample) -> int:
        return len(self._stretches(sample))

    def coverage(self, sample: Sample) -> str:
        count = self.combinations(sample)
        return f"the background is tried at {count} stretch{'es' * (count > 1)}"

    def disturb(self, signal: Signal, sample: Sample) -> Iterator[Signal]:
        most, whole, cases = amplitude(self.eps)[1], sample.whole, self._stretches(sample)

        def added(recording: Recording, track: Floats, start: int, own_rms: float) -> Signal:
            name = "mix" if len(self.noise) == 1 else f"mix of {recording.name}"
            part = _looped(track, start + sample.start, len(sample.x))
            noise = sample.along_time(part / own_rms * whole.rms)
            level = Parameter(name, 0.0, most, unit="dB", shown=in_decibels, knee=QUIET)
            return Signal.of(noise, 3 * gamma(whole.size + 8) * noise).times(level)

        for place, starts, levels in cases:
            each = zip(self.noise, self._tracks(sample)[0], starts, levels, strict=True)
            mixed = signal.plus(added(*one) for one in each if one[-1])
            at_start = len(cases) == 1 and place in ("0 s", "sample 0")
            yield mixed if at_start else mixed.labelled(f"noise from {place}")


@dataclass(frozen=True)
class Hum(Perturbation):
    """x + Σ a·√2·RMS(x)·sin(2πft + φ) over the frequencies f, for any φ and 0 ≤ a ≤ 10^(ε/20).

    `hz` is one frequency or several. ε = −20 is hum down to 20 dB SNR.

    Example:
        >>> Hum(-20, hz=[50, 150]).options
        'hz=50,150'
    """

    name = "hum"
    description = replace(
        _ADDED,
        definition="a hum of any phase is added at up to ε",
        flags=(_list_flag("hz", "F", "the frequencies (default: 50)", required=False),),
    )
    eps: float
    hz: Any = 50

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "hz", _positive(self.hz, "the frequencies of hum"))

    @cached_property
    def _worded(self) -> dict[str, str]:
        return {"hz": "" if self.hz == (50,) else f"hz={_listed(self.hz)}"}

    def _details(self) -> str:
        return f"at {_listed(self.hz, ' and ')} Hz"

    def overlap(self, rate: int | None) -> tuple[int, int] | None:
        return 0, 0

    def disturb(self, signal: Signal, sample: Sample) -> Signal:
        most, peak = amplitude(self.eps)[1], math.sqrt(2) * sample.whole.rms
        if (rate := _rate(self, sample, self.hz)) is None:
            return _within(signal, len(self.hz) * most * peak)

        def tone(hertz: float) -> Signal:
            # sin(u + φ) = cos φ·sin u + sin φ·cos u
            angle = sample.along_time(2 * np.pi * hertz / rate * sample.steps)
            error = peak * (8 * UNIT * angle + LIBM + gamma(sample.whole.size + 16))
            phasor = Phasor.up_to(f"hum {hertz:g} Hz", most, QUIET)
            waves = Signal.of(peak * np.sin(angle), error).times(phasor.cos)
            waves += Signal.of(peak * np.cos(angle), error).times(phasor.sin)
            return replace(waves, causes=(phasor, *waves.causes))

        return signal.plus(map(tone, self.hz))


def _band_gain(change: float) -> float:
    return in_decibels(1 + change)


@dataclass(frozen=True)
class Equaliser(Perturbation):
    """Σ gᵢxᵢ, with |20·log₁₀ gᵢ| ≤ ε, where xᵢ is the part of the clip's DFT in band i.

    `edges` are in Hz, and each belongs to the band above it.

    Example:
        >>> Equaliser(20, [2]).box([0.05, 0.05, 0.05, 0.05], sample_rate=4).upper.round(6).tolist()
        [0.5, 0.5, 0.5, 0.5]
    """

    name = "eq"
    description = replace(
        _FACTOR,
        definition="each frequency band is louder or quieter by up to ε",
        flags=(_list_flag("edges", "HZ", "the edges between the bands"),),
    )
    eps: float
    edges: ArrayLike

    def __post_init__(self) -> None:
        super().__post_init__()
        edges = dict.fromkeys(_positive(self.edges, "the edges of eq"))
        object.__setattr__(self, "edges", tuple(edges))

    @cached_property
    def _worded(self) -> dict[str, str]:
        return {"edges": f"edges={_listed(self.edges)}"}

    def _details(self) -> str:
        return f"with the bands divided at {_listed(self.edges, ' and ')} Hz"

    def disturb(self, signal: Signal, sample: Sample) -> Signal:
        # As x + Σ (gᵢ − 1)·xᵢ, so that only the change is filtered and noise is enclosed closely.
        low, high = amplitude(-self.eps)[0] - 1, amplitude(self.eps)[1] - 1
        if self.eps:
            low, high = float(down(low)), float(up(high))
        edges, steps = np.asarray(self.edges).tolist(), len(sample.x)
        if (rate := _rate(self, sample, edges)) is None:
            return _within(signal, high * np.linalg.norm(_peak(signal), axis=0))

        def bands() -> Iterator[Signal]:
            # In fractions, so that a bin on an edge is never rounded to the band below.
            firsts = [math.ceil(Fraction(repr(edge)) * steps / Fraction(rate)) for edge in edges]
            band_of = np.searchsorted(firsts, np.arange(steps // 2 + 1), side="right")
            for band, (start, end) in enumerate(pairwise([0, *edges, rate / 2])):
                name = f"eq {start:g}-{end:g} Hz"
                change = Parameter(name, low, high, unit="dB", shown=_band_gain)
                yield signal.filter(band_of == band).times(change)

        return signal.plus(bands())


@dataclass(frozen=True)
class Echo(Perturbation):
    """x + Σ aᵢ·x(t − dᵢ), with |aᵢ| ≤ 10^(ε/20) and x = 0 before the clip.

    `delays` are in milliseconds, and are rounded to whole samples.

    Example:
        >>> Echo(-20, [1]).box([1.0, 0.0, 0.0], sample_rate=2000).upper.round(9).tolist()
        [1.0, 0.0, 0.1]
    """

    name = "echo"
    description = replace(
        _ADDED,
        definition="an echo of either sign is added at up to ε",
        snr=False,
        flags=(_list_flag("delays", "MS", "the delays, in milliseconds"),),
    )
    eps: float
    delays: ArrayLike

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "delays", _positive(self.delays, "the delays of echo"))

    @cached_property
    def _worded(self) -> dict[str, str]:
        return {"delays": f"delays={_listed(self.delays)}"}

    def _details(self) -> str:
        return f"after {_listed(self.delays, ' and ')} ms"

    def overlap(self, rate: int | None) -> tuple[int, int] | None:
        return (math.ceil(np.max(self.delays) * rate / 1000), 0) if rate else None

    def disturb(self, signal: Signal, sample: Sample) -> Signal:
        most, delays = amplitude(self.eps)[1], np.asarray(self.delays).tolist()
        if (rate := _rate(self, sample)) is None:
            return _within(signal, len(delays) * most * np.maximum.accumulate(_peak(signal)))

        def echo(delay: float) -> Signal:
            steps = len(sample.x)
            if not (lag := round(min(delay * rate / 1000, steps))):
                raise InputError(
                    f"an echo after {delay:g} ms is under one sample at {rate} Hz; the delays are "
                    "in milliseconds"
                )
            delayed = signal.take(np.arange(steps) - lag)
            level = Parameter(f"echo {delay:g} ms", -most, most, unit="dB", shown=in_decibels)
            return delayed.times(level)

        return signal.plus(map(echo, delays))


@dataclass(frozen=True, eq=False)
class Reverb(Perturbation):
    """x + a·w, with 0 ≤ a ≤ 10^(ε/20): a room's reverberation, at up to ε from the clip's level.

    w is x convolved with an impulse response, cut to the clip and scaled to the clip's RMS. The set
    has one case for each response. In a chain, it is the signal so far that is convolved, and the
    scale stays that of the clean clip.

    Attributes:
        eps: The level of the reverberation, in decibels from that of the clip.
        response: An audio file or an array, or a list of them.

    Example:
        >>> Reverb(-20, [0.0, 3.0]).box([0.5, 0.0, 0.0]).upper.round(6).tolist()
        [0.5, 0.05, 0.0]
    """

    name = "reverb"
    description = replace(
        _ADDED,
        definition="a room's reverberation is added at up to ε",
        snr=False,
        flags=(_list_flag("response", "FILE", "the rooms' impulse responses"),),
    )
    eps: float
    response: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "response", Recording.listed(self.response, "impulse response"))

    @cached_property
    def _worded(self) -> dict[str, str]:
        return {"response": _content("response", self.response)}

    def _details(self) -> str:
        return f"with the impulse response of {_names(self.response, ' or ')}"

    def _prepare(self, rate: int | None, series: bool) -> str:
        self.overlap(rate)  # Workers then get the resampled responses.
        return ""

    def overlap(self, rate: int | None) -> tuple[int, int] | None:
        return max(len(response.at_rate(rate)) for response in self.response) - 1, 0

    def combinations(self, sample: Sample) -> int:
        return len(self.response)

    def disturb(self, signal: Signal, sample: Sample) -> Iterator[Signal]:
        whole, cases = sample.whole, []
        for response in self.response:
            taps = response.at_rate(sample.rate)[: whole.length]
            measure = partial(_reverb_scale, whole, taps, response.name)
            cases.append((response, taps, *whole.measured(("reverb", response.sha256), measure)))
        for response, taps, scale, error in cases:
            wet = signal.convolved(taps) * scale
            wet = replace(wet, error=wet.error + error * _peak(wet))
            name = "reverb" if len(cases) == 1 else f"reverb of {response.name}"
            most = amplitude(self.eps)[1]
            yield signal + wet.times(
                Parameter(name, 0.0, most, unit="dB", shown=in_decibels, knee=QUIET)
            )


def _reverb_scale(whole: WholeSample, taps: Floats, name: str) -> tuple[float, float]:
    """Returns RMS(x) / RMS(x convolved with the taps), and a bound on its relative error.

    The convolution is by overlap-save. A block is no shorter than its overlap, so each sample is
    in at most two, and the whole error has a 2-norm under 2·slack times that of x.

    Raises:
        InputError: Within the sample, the convolution is lost in its own rounding.
    """
    if not whole.rms:
        return 0.0, 0.0
    steps = min(max(len(taps), spool.BLOCK // 8), whole.length)
    length = fft_length(steps + len(taps), len(taps))
    factors = np.fft.rfft(taps, length)

    def block(start: int) -> Floats:
        first = max(start - len(taps), 0)
        x = whole.excerpt(first, start + steps).astype(np.float64).T
        return np.fft.irfft(np.fft.rfft(x, length) * factors)[..., start - first : x.shape[-1]]

    wet = rms(map(block, range(0, whole.length, steps)))
    if not wet > 1000 * (lost := 2 * filter_error(factors, length) * whole.rms):
        raise InputError(
            f"the impulse response {name} adds nothing before the clip ends; cut the silence from "
            "its start"
        )
    return whole.rms / wet, 2 * lost / wet + 4 * gamma(whole.size + 8)
