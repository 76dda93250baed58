"""The MFCC front end, from a waveform to features.

`mfcc_design.py` has its settings and matrices, and `mfcc_presets.py` other libraries' defaults.
"""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Floats
from starreach.base.errors import InputError, UnsupportedError
from starreach.base.reading import real_array
from starreach.ir.tensor import Tensor
from starreach.layers.mfcc_presets import SCALINGS, choose
from starreach.layers.windows import Window, patches
from starreach.model.base import Model, Sequential
from starreach.model.shapes import zero_filled
from starreach.model.wrappers import Arranged
from starreach.relaxations.functions import Fn

TOML_VERSION = 2
MAX_TOML_BYTES = 2**20


class MFCC(Model):
    """Mel-frequency cepstral coefficients: [..., samples] to [..., frames, features].

    A frame s gives D·log(Λ·|F·s|² + floor), where F is the DFT with the window and pre-emphasis, Λ
    the mel filter bank and D the DCT with the lifter. Overlapping frames read the same samples,
    so they share their noise. With `magnitude`, |F·s| is not squared. Proofs are about F, Λ and
    D as they are stored, in float64. See Davis and Mermelstein, "Comparison of Parametric
    Representations for Monosyllabic Word Recognition in Continuously Spoken Sentences", IEEE
    Transactions on Acoustics, Speech, and Signal Processing, 1980.

    Args:
        preset: The library whose defaults to take, such as "tensorflow".
        mean: What is subtracted at the end, as one number or one for each feature. By default
            it is 0, unless the preset has its own.
        deviation: What the result is then divided by, which is likewise 1.
        **settings: Values that replace the preset's. docs/audio.md lists them.

    Example:
        >>> front_end = MFCC(preset="python_speech_features", sample_rate=8000, coefficients=12)
        >>> front_end(np.sin(np.arange(8000))).shape
        (99, 12)
    """

    def __init__(
        self,
        /,
        *,
        preset: str = "dac",
        mean: ArrayLike | None = None,
        deviation: ArrayLike | None = None,
        **settings: Any,
    ) -> None:
        self.design = design = choose(preset, settings)
        self.sample_rate = design.sample_rate
        self.features = design.coefficients or design.filters
        centre, spread = SCALINGS.get(preset, (0.0, 1.0))
        self.mean = real_array(centre if mean is None else mean, "MFCC: mean")
        self.deviation = real_array(spread if deviation is None else deviation, "MFCC: deviation")
        if not {self.mean.shape, self.deviation.shape} <= {(), (self.features,)}:
            raise InputError(f"MFCC: mean and deviation must each be 1 or {self.features} numbers")
        if (self.deviation <= 0).any():
            raise InputError("MFCC: deviation must be above 0")

    @classmethod
    def from_toml(cls, path: str | Path) -> MFCC:
        """Read a front end from a TOML file, which holds `version` and the constructor's arguments.

        Raises:
            InputError: The file cannot be read, or a setting is unknown or unusable.
        """
        try:
            if Path(path).stat().st_size > MAX_TOML_BYTES:
                raise UnsupportedError(f"a front end's file may hold {MAX_TOML_BYTES:,} bytes")
            settings = tomllib.loads(Path(path).read_text("utf-8-sig"))
            version = settings.pop("version", None)
            if version == 1:  # Its decibels are 10·log₁₀, of a magnitude too.
                settings.setdefault("decibel_factor", 10)
            elif version != TOML_VERSION:
                found = "has no version" if version is None else f"has version {version!r}"
                raise InputError(f"it {found}; this release reads `version = {TOML_VERSION}` and 1")
            if settings.get("dynamic_range") == "none":  # TOML has no null
                settings["dynamic_range"] = None
            return cls(**settings)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from error
        except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
            raise InputError(f"{path}: not a TOML file in UTF-8 ({error})") from error
        except InputError as error:
            raise type(error)(f"{path}: {error}") from error

    def before(self, model: Model, *, layout: str | None = None) -> Model:
        """Chain this front end and a model, into one model that takes the waveform.

        Args:
            model: The model that takes these features.
            layout: The axes of that model's input, where they cannot be inferred.
        """
        if model.sample_rate not in (None, self.sample_rate):
            raise InputError(
                f"the front end is for {self.sample_rate} Hz audio, but the model states "
                f"{model.sample_rate} Hz; correct its sample_rate"
            )
        return Sequential(self, Arranged(model, layout))

    def _summary(self) -> list[str]:
        design = self.design
        frames = f"frames of {design.frame_length} every {design.frame_step}"
        return [f"{self.sample_rate} Hz → {self.features}", frames]

    def _add_provenance(self, record: dict[str, Any]) -> None:
        settings = self.design.recorded() | {"mean": self.mean, "deviation": self.deviation}
        record["front_end"] = {name: np.asarray(value).tolist() for name, value in settings.items()}

    def build(self, x: Tensor) -> Tensor:
        design = self.design
        if x.ndim == 0:
            raise InputError("MFCC: the input must be a waveform [..., samples], not one number")
        if "_matrices" not in vars(self):  # one copy for the graphs of every length
            self._matrices = *self._spectrum_and_bank(), design.cepstrum()
        spectrum, bank, cepstrum = self._matrices
        squares = self._frames(x).linear(spectrum).apply(Fn.SQUARE)
        if design.magnitude:
            bins = len(spectrum) // 2
            y = (squares[..., :bins] + squares[..., bins:]).apply(Fn.SQRT).linear(bank)
        else:
            y = squares.linear(bank)
        # Bands scale with the clip, so they are normalised in its place: the spectrum stays linear.
        level = self._level(x)
        if not design.log:
            y = y if level is None else y / level
        else:
            floor = design.floor if level is None else level * design.floor
            y = (y + floor if design.floor_mode == "add" else y.maximum(floor)).apply(Fn.LOG)
            y = y if level is None else y - level.apply(Fn.LOG)
        if design.decibels:
            y = y * (design.decibel_factor / np.log(10))
        if design.relative_to_max:
            y = y - y.max((-2, -1), keepdims=True)
        if design.dynamic_range is not None:
            top = 0.0 if design.relative_to_max else y.max((-2, -1), keepdims=True)
            y = y.maximum(top - design.dynamic_range)
        if design.dct or design.energy_first:
            y = y.linear(cepstrum)
        if self.mean.any() or (self.deviation != 1).any():
            y = (y - self.mean) / self.deviation
        return y

    def _spectrum_and_bank(self) -> tuple[Floats, Floats]:
        design = self.design
        if not design.magnitude:
            return design.spectrum(), design.bands()
        bank = design.bank()
        used = bank.any(axis=0)  # each bin costs a root
        if not used.any():
            raise InputError("MFCC: no bin of the FFT lies between low_hz and high_hz")
        return design.spectrum()[np.tile(used, 2)], bank[:, used]

    def _level(self, x: Tensor) -> Tensor | None:
        """Return what normalising the clip divides its bands by, as [..., 1, 1]."""
        if self.design.normalise == "none":
            return None
        top = x.max(-1, keepdims=True)
        if self.design.normalise == "peak":
            top = top.maximum((-x).max(-1, keepdims=True))
        top = top[..., None]
        return top.apply(Fn.LEAKY_RELU, -1.0) if self.design.magnitude else top.apply(Fn.SQUARE)

    def _frames(self, x: Tensor) -> Tensor:
        """Cut the clip into [..., frames, frame_length]. An overlap adds no node."""
        design = self.design
        samples = design.clip_length or x.shape[-1]
        if samples > x.shape[-1]:
            x = x.builder.concatenate([x, np.zeros((*x.shape[:-1], samples - x.shape[-1]))], -1)
        x = x[..., :samples]
        if design.preemphasis and design.preemphasis_scope == "signal":
            rest = x.builder.combine([(1.0, x[..., 1:]), (-design.preemphasis, x[..., :-1])])
            x = x.builder.concatenate([x[..., :1], rest], -1)
        span = design.n_fft if design.pad_window else design.frame_length
        step = design.frame_step
        before = after = span // 2 if design.padding in ("center", "reflect") else 0
        if design.padding == "end":
            after = span - samples if samples < span else (span - samples) % step
        if design.padding == "steps":
            after = max(0, span - 1 - (samples - 1) % step)
        if design.padding == "symmetric":  # Each frame is centred on a step of its own.
            before, count = span // 2 - step // 2, (samples + step // 2) // step
            after = (count - 1) * step + span - before - samples
            if before < 0:
                raise InputError('MFCC: padding = "symmetric" needs frames as long as their step')
        after -= step * design.drop_last_frame
        if before + samples + after < span:
            raise InputError(
                f"MFCC: a clip of {samples} samples is shorter than one frame of {span}; "
                'lengthen it, or set padding = "end" if the model was trained that way'
            )
        if (mode := design.padding) == "reflect" or mode == "symmetric":
            widths = [(0, 0)] * (x.ndim - 1) + [(before, max(after, 0))]
            x, before, after = x.move(lambda slots: np.pad(slots, widths, mode)), 0, min(after, 0)
        x = x[..., :after] if after < 0 else x
        window = Window(span, step, before=before, after=max(after, 0))
        start = (span - design.frame_length) // 2
        frames = patches(x.slots[..., None], [window])[..., start : start + design.frame_length, 0]
        return zero_filled(x, frames)
