"""The settings of an MFCC front end, and the matrices that they define."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_origin

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.errors import InputError, UnsupportedError

MAX_FFT_SIZE = 4096
MAX_FILTERS = 512

#: w(θ) = Σₖ aₖ cos kθ, with θ from 0 to 2π over the frame.
WINDOWS = {
    "rectangular": (1.0,),
    "hann": (0.5, -0.5),
    "hamming": (0.54, -0.46),
    "blackman": (0.42, -0.5, 0.08),
}


@dataclass(frozen=True, kw_only=True)
class Design:
    """Every choice on which MFCC libraries differ, in the order of the pipeline.

    docs/audio.md defines each. The defaults are those of the DAC paper. Lengths are in samples.
    """

    sample_rate: int
    gain: float = 1.0
    preemphasis: float = 0.97
    preemphasis_scope: Literal["frame", "signal"] = "frame"
    padding: Literal["none", "end", "center", "reflect"] = "none"
    frame_length: int = 256
    frame_step: int = 200
    window: Literal["rectangular", "hann", "hamming", "blackman"] = "hamming"
    periodic: bool = True
    fft_size: int | None = None
    pad_window: bool = False
    divide_power: bool = True
    filters: int = 10
    low_hz: float = 0.0
    high_hz: float | None = None
    mel_scale: Literal["htk", "slaney"] = "htk"
    snap_to_bins: bool = True
    unit_area: bool = False
    floor: float = 1e-10
    floor_mode: Literal["add", "max"] = "add"
    decibels: bool = False
    dynamic_range: float | None = None
    dct: bool = True
    coefficients: int | None = None
    lifter: float = 0.0
    lifter_start: int = 0
    energy_first: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            _check_type(field.name, getattr(self, field.name), field.type)
        if max(self.n_fft, self.frame_step) > MAX_FFT_SIZE or self.filters > MAX_FILTERS:
            raise UnsupportedError(
                f"MFCC: past the limit of {MAX_FFT_SIZE} samples a frame, step or FFT, "
                f"or {MAX_FILTERS} filters"
            )
        kept = self.filters if self.coefficients is None else self.coefficients
        rules = {
            "sample_rate, gain and floor must be above 0": (
                min(self.sample_rate, self.gain, self.floor) > 0
            ),
            "frame_length must be at least 2, and frame_step at least 1 (both count samples)": (
                self.frame_length >= 2 and self.frame_step >= 1
            ),
            f"fft_size must be at least frame_length ({self.frame_length})": (
                self.n_fft >= self.frame_length
            ),
            "low_hz and high_hz must rise from 0 to at most half the sample rate": (
                0 <= self.low_hz < self.top_hz <= self.sample_rate / 2
            ),
            "filters must be at least 1, and coefficients between 1 and filters": (
                1 <= kept <= self.filters
            ),
            "coefficients and lifter need dct": self.dct or not (self.coefficients or self.lifter),
            "lifter and dynamic_range must not be negative": (
                min(self.lifter, self.dynamic_range or 0) >= 0
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise InputError(f"MFCC: {rule}")

    @property
    def n_fft(self) -> int:
        return self.frame_length if self.fft_size is None else self.fft_size

    @property
    def top_hz(self) -> float:
        return self.sample_rate / 2 if self.high_hz is None else self.high_hz

    def spectrum(self) -> Floats:
        """[2·bins, frame_length]: from a frame to its DFT's real parts, then its imaginary parts.

        It includes the gain, the window and, where that is done per frame, the pre-emphasis.
        """
        n = np.arange(self.frame_length)
        theta = 2 * np.pi * n / (self.frame_length - (not self.periodic))
        window = sum(a * np.cos(k * theta) for k, a in enumerate(WINDOWS[self.window]))
        phase = 2 * np.pi / self.n_fft * (np.outer(np.arange(self.n_fft // 2 + 1), n) % self.n_fft)
        matrix: Floats = np.vstack([np.cos(phase), -np.sin(phase)]) * (window * self.gain)
        if self.preemphasis_scope == "frame":
            matrix[:, :-1] -= self.preemphasis * matrix[:, 1:]
        return matrix

    def bands(self) -> Floats:
        """[filters, 2·bins]: from the squares of `spectrum`'s outputs to each band's energy.

        With `energy_first` there is one more row, for the whole frame's energy.
        """
        to_mel, to_hz = MEL_SCALES[self.mel_scale]
        hz = to_hz(np.linspace(to_mel(self.low_hz), to_mel(self.top_hz), self.filters + 2))
        bins = np.arange(self.n_fft // 2 + 1)
        if self.snap_to_bins:
            edges = np.floor((self.n_fft + 1) * hz / self.sample_rate)[:, None]
        else:
            edges = (self.n_fft * hz / self.sample_rate)[:, None]
        left, peak, right = edges[:-2], edges[1:-1], edges[2:]
        with np.errstate(all="ignore"):  # snapped edges can coincide; such a side holds no bin
            slopes = np.where(
                bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak)
            )
        bank = np.where((left <= bins) & (bins < right), slopes, 0.0)
        if self.unit_area:
            bank *= (2 / (hz[2:] - hz[:-2]))[:, None]
        if self.energy_first:
            bank = np.vstack([bank, np.ones(len(bins))])
        return np.tile(bank / (self.n_fft if self.divide_power else 1), 2)

    def cepstrum(self) -> Floats:
        """[features, rows of `bands`]: the orthonormal DCT-II and the lifter."""
        p = self.filters
        k = np.arange(self.coefficients or p)[:, None]
        matrix = np.eye(p)
        if self.dct:
            matrix = np.cos(np.pi * k * (np.arange(p) + 0.5) / p) * np.sqrt((1 + (k > 0)) / p)
            if self.lifter:
                matrix *= 1 + self.lifter / 2 * np.sin(
                    np.pi * (k + self.lifter_start) / self.lifter
                )
        if self.energy_first:
            matrix = np.pad(matrix, ((0, 0), (0, 1)))
            matrix[0] = np.arange(p + 1) == p
        return matrix


def _python_speech_features(rate: int, given: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "preemphasis_scope": "signal",
        "padding": "end",
        "frame_length": int(0.025 * rate + 0.5),
        "frame_step": int(0.01 * rate + 0.5),
        "window": "rectangular",
        "periodic": False,  # as numpy's windows, which its users pass
        "fft_size": 512,
        "filters": 26,
        "floor": float(np.finfo(float).eps),
        "floor_mode": "max",
    } | ({"coefficients": 13, "lifter": 22, "energy_first": True} if given.get("dct", True) else {})


def _librosa(rate: int, given: Mapping[str, Any]) -> dict[str, Any]:
    fft_size = given.get("fft_size", 2048)
    return {
        "preemphasis": 0.0,
        "preemphasis_scope": "signal",
        "padding": "center",
        "frame_length": fft_size,
        "frame_step": 512,
        "window": "hann",
        "fft_size": fft_size,
        "pad_window": True,
        "divide_power": False,
        "filters": 128,
        "mel_scale": "slaney",
        "snap_to_bins": False,
        "unit_area": True,
        "floor_mode": "max",
        "decibels": True,
        "dynamic_range": 80.0,
        "lifter_start": 1,
    } | ({"coefficients": 20} if given.get("dct", True) else {})


#: Each library's defaults, where they differ from ours, given the sample rate and what was set.
PRESETS: dict[str, Callable[[int, Mapping[str, Any]], dict[str, Any]]] = {
    "dac": lambda rate, given: {},
    "python_speech_features": _python_speech_features,
    "librosa": _librosa,
}


def choose(preset: str, settings: Mapping[str, Any]) -> Design:
    """A preset with some of its settings replaced."""
    known = [field.name for field in fields(Design)]
    for name in settings:
        if name not in known:
            close = get_close_matches(name.lower(), known, 1, 0.4)
            hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
            raise InputError(f"MFCC: unknown setting {name!r}; {hint}")
    if not isinstance(preset, str) or preset not in PRESETS:
        raise InputError(f"MFCC: unknown preset {preset!r}; choose from {', '.join(PRESETS)}")
    if "sample_rate" not in settings:
        raise InputError("MFCC: sample_rate is missing; give it in Hz")
    _check_type("sample_rate", settings["sample_rate"], int)
    _check_type("fft_size", settings.get("fft_size"), int | None)
    return Design(**PRESETS[preset](settings["sample_rate"], settings) | dict(settings))


def _check_type(name: str, value: Any, expected: Any) -> None:
    """Refuse a setting that does not fit its annotation: settings come from users' files."""
    choices = get_args(expected) or (expected,)
    if get_origin(expected) is Literal:
        wanted, fits = " or ".join(map(repr, choices)), isinstance(value, str) and value in choices
    else:
        wanted, kind = _KINDS[choices[0]]
        fits = isinstance(value, kind) and isinstance(value, bool) == (kind is bool)
        fits = (fits and abs(value) < 1e100) or (value is None and type(None) in choices)
    if not fits:
        raise InputError(f"MFCC: {name} must be {wanted}, not {value!r}")


_KINDS: dict[type, tuple[str, Any]] = {
    bool: ("true or false", bool),
    int: ("a whole number", Integral),
    float: ("a finite number", Real),
}

# Slaney's scale is linear up to 1 kHz, which is 15 mel, and then gains 27 mel per factor of 6.4.
_PER_LOG = 27 / np.log(6.4)
MEL_SCALES: dict[str, Any] = {
    "htk": (lambda hz: 2595 * np.log10(1 + hz / 700), lambda mel: 700 * (10 ** (mel / 2595) - 1)),
    "slaney": (
        lambda hz: 0.015 * hz if hz < 1000 else 15 + _PER_LOG * np.log(hz / 1000),
        lambda mel: np.where(mel < 15, mel / 0.015, 1000 * np.exp((mel - 15) / _PER_LOG)),
    ),
}
