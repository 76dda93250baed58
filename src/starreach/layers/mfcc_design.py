"""The settings of an MFCC front end, and the matrices that they define."""

from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_origin

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.errors import InputError, UnsupportedError

MAX_FFT_SIZE = 4096
MAX_FILTERS = 512
MAX_CLIP_LENGTH = 2**24

#: w(θ) = Σₖ aₖ cos kθ, with θ from 0 to 2π over the frame.
WINDOWS = {
    "rectangular": (1.0,),
    "hann": (0.5, -0.5),
    "hamming": (0.54, -0.46),
    "blackman": (0.42, -0.5, 0.08),
    "povey": (0.5, -0.5),
}
#: Kaldi's window is a Hann window to this power.
POVEY_POWER = 0.85


def _optional(default: Any) -> Any:
    """Declare a setting that the `repr`, and so a stored digest, leaves out at its default."""
    return field(default=default, repr=False)


def _unrecorded(default: Any) -> Any:
    """Declare a setting that a stored claim, too, leaves out at its default."""
    return field(default=default, repr=False, metadata={"unrecorded": True})


@dataclass(frozen=True, kw_only=True, repr=False)
class Design:
    """Every choice on which MFCC libraries differ, in the order of the pipeline.

    docs/audio.md defines each. The defaults are those of the DAC paper. Lengths are in samples.
    """

    sample_rate: int
    normalise: Literal["none", "peak", "max"] = _optional("none")
    clip_length: int | None = _optional(None)
    gain: float = 1.0
    remove_dc: bool = _unrecorded(False)
    preemphasis: float = 0.97
    preemphasis_scope: Literal["frame", "signal"] = "frame"
    preemphasis_first: bool = _unrecorded(False)
    padding: Literal["none", "end", "steps", "center", "reflect", "symmetric"] = "none"
    frame_length: int = 256
    frame_step: int = 200
    drop_last_frame: bool = _unrecorded(False)
    window: Literal["rectangular", "hann", "hamming", "blackman", "povey"] = "hamming"
    periodic: bool = True
    fft_size: int | None = None
    cut_frames: bool = _optional(False)
    pad_window: bool = False
    unit_window: bool = _optional(False)
    magnitude: bool = _optional(False)
    divide_power: bool = True
    filters: int = 10
    low_hz: float = 0.0
    high_hz: float | None = None
    mel_scale: Literal["htk", "slaney"] = "htk"
    slopes: Literal["hz", "mel"] = _optional("hz")
    snap_to_bins: bool = True
    skip_lowest_bin: bool = _optional(False)
    last_bin_hz: float | None = _optional(None)
    unit_area: bool = False
    log: bool = _optional(True)
    floor: float = 1e-10
    floor_mode: Literal["add", "max"] = "add"
    decibels: bool = False
    decibel_factor: int = _optional(10)
    relative_to_max: bool = _unrecorded(False)
    dynamic_range: float | None = None
    dct: bool = True
    dct_scale: Literal["ortho", "htk", "none"] = _optional("ortho")
    coefficients: int | None = None
    lifter: float = 0.0
    lifter_start: int = 0
    energy_first: bool = False

    def __post_init__(self) -> None:
        for setting in fields(self):
            check_type(setting.name, getattr(self, setting.name), setting.type)
        if (
            max(self.n_fft, self.frame_length, self.frame_step) > MAX_FFT_SIZE
            or self.filters > MAX_FILTERS
            or (self.clip_length or 0) > MAX_CLIP_LENGTH
        ):
            raise UnsupportedError(
                f"MFCC: past the limit of {MAX_FFT_SIZE} samples a frame, step or FFT, "
                f"{MAX_CLIP_LENGTH} a clip, or {MAX_FILTERS} filters"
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
                self.n_fft >= (2 if self.cut_frames and not self.pad_window else self.frame_length)
            ),
            "clip_length and last_bin_hz must be above 0": all(
                value is None or value > 0 for value in (self.clip_length, self.last_bin_hz)
            ),
            "slopes in mel need snap_to_bins = false": self.slopes == "hz" or not self.snap_to_bins,
            "decibels and dynamic_range need log": (
                self.log or not (self.decibels or self.dynamic_range is not None)
            ),
            "relative_to_max needs log": self.log or not self.relative_to_max,
            'remove_dc and preemphasis_first need preemphasis_scope = "frame"': (
                self.preemphasis_scope == "frame" or not (self.remove_dc or self.preemphasis_first)
            ),
            "decibel_factor must be 10 or 20": self.decibel_factor in (10, 20),
            "decibel_factor = 20 needs decibels": self.decibels or self.decibel_factor == 10,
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

    def __repr__(self) -> str:
        values = ((setting, getattr(self, setting.name)) for setting in fields(self))
        shown = (f"{s.name}={value!r}" for s, value in values if s.repr or value != s.default)
        return f"Design({', '.join(shown)})"

    def recorded(self) -> dict[str, Any]:
        """Return the settings as a claim holds them."""
        values = ((setting, getattr(self, setting.name)) for setting in fields(self))
        return {s.name: value for s, value in values if not s.metadata or value != s.default}

    @property
    def n_fft(self) -> int:
        return self.frame_length if self.fft_size is None else self.fft_size

    @property
    def top_hz(self) -> float:
        return self.sample_rate / 2 if self.high_hz is None else self.high_hz

    def spectrum(self) -> Floats:
        """Build the matrix [2·bins, frame_length] of a frame's DFT: real parts, then imaginary.

        It includes the gain, the window and whatever else is done to each frame alone.
        """
        n = np.arange(self.frame_length)
        theta = 2 * np.pi * n / (self.frame_length - (not self.periodic))
        window = sum(a * np.cos(k * theta) for k, a in enumerate(WINDOWS[self.window]))
        if self.window == "povey":
            window = np.abs(window) ** POVEY_POWER
        if self.unit_window:
            window = window / np.linalg.norm(window)
        window = window * (n < self.n_fft)
        phase = 2 * np.pi / self.n_fft * (np.outer(np.arange(self.n_fft // 2 + 1), n) % self.n_fft)
        matrix: Floats = np.vstack([np.cos(phase), -np.sin(phase)]) * (window * self.gain)
        if self.preemphasis_scope == "frame":
            matrix[:, 0] *= 1 - self.preemphasis * self.preemphasis_first
            matrix[:, :-1] -= self.preemphasis * matrix[:, 1:]
        if self.remove_dc:
            matrix -= matrix.mean(axis=1, keepdims=True)
        return matrix

    def bank(self) -> Floats:
        """Build the mel filter bank [filters, bins], on each bin's power or magnitude.

        With `energy_first` there is one more row, for the whole frame.
        """
        to_mel, to_hz = MEL_SCALES[self.mel_scale]
        mel = np.linspace(to_mel(self.low_hz), to_mel(self.top_hz), self.filters + 2)
        hz = to_hz(mel)
        bins = np.arange(self.n_fft // 2 + 1)
        # The filters may take the bins to span another range than they do.
        size, rate = self.n_fft, float(self.sample_rate)
        if self.last_bin_hz is not None:
            size, rate = len(bins) - 1, self.last_bin_hz
        if self.slopes == "mel":
            bank = _triangles(mel, np.array([to_mel(k * rate / size) for k in bins]))
        elif self.snap_to_bins:
            bank = _triangles(np.floor((size + 1) * hz / rate), bins)
        else:
            bank = _triangles(size * hz / rate, bins)
        if self.skip_lowest_bin:
            bank[:, : int(1.5 + self.low_hz / (rate / size))] = 0
        if self.unit_area:
            bank *= (2 / (hz[2:] - hz[:-2]))[:, None]
        if self.energy_first:
            bank = np.vstack([bank, np.ones(len(bins))])
        divisor = self.n_fft if self.divide_power else 1
        return bank / (divisor**0.5 if self.magnitude else divisor)

    def bands(self) -> Floats:
        """Build the matrix [filters, 2·bins] from the squares of `spectrum` to band energies."""
        return np.tile(self.bank(), 2)

    def cepstrum(self) -> Floats:
        """Build the DCT-II with the lifter, as [features, rows of `bands`]."""
        p = self.filters
        k = np.arange(self.coefficients or p)[:, None]
        matrix = np.eye(p)
        if self.dct:
            squared: dict[str, Any] = {"ortho": (1 + (k > 0)) / p, "htk": 2 / p, "none": 4}
            matrix = np.cos(np.pi * k * (np.arange(p) + 0.5) / p) * np.sqrt(squared[self.dct_scale])
            if self.lifter:
                matrix *= 1 + self.lifter / 2 * np.sin(
                    np.pi * (k + self.lifter_start) / self.lifter
                )
        if self.energy_first:
            matrix = np.pad(matrix, ((0, 0), (0, 1)))
            matrix[0] = np.arange(p + 1) == p
        return matrix


def _triangles(edges: Floats, at: Floats | Ints) -> Floats:
    """Build filters [len(edges) − 2, len(at)]. Row j rises from edge j to 1 at the next."""
    left, peak, right = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    with np.errstate(all="ignore"):  # snapped edges can coincide; such a side holds no bin
        slopes = np.where(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
    return np.where((left <= at) & (at < right), slopes, 0.0)


def check_type(name: str, value: Any, expected: Any) -> None:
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
