"""The front ends of well-known libraries, as settings of a `Design`."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

import numpy as np

from starreach.base.errors import InputError
from starreach.layers.mfcc_design import Design, check_type

Given = Mapping[str, Any]


def _python_speech_features(rate: int, given: Given) -> dict[str, Any]:
    length = given.get("frame_length", int(0.025 * rate + 0.5))
    return {
        "preemphasis_scope": "signal",
        "padding": "end",
        "frame_length": length,
        "frame_step": int(0.01 * rate + 0.5),
        "window": "rectangular",
        "periodic": False,  # as numpy's windows, which its users pass
        "fft_size": 512,
        "cut_frames": length > (given.get("fft_size", 512) or length),
        "filters": 26,
        "floor": float(np.finfo(float).eps),
        "floor_mode": "max",
    } | ({"coefficients": 13, "lifter": 22, "energy_first": True} if given.get("dct", True) else {})


def _librosa(rate: int, given: Given) -> dict[str, Any]:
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


def _librosa_max(rate: int, given: Given) -> dict[str, Any]:
    """Match `power_to_db(melspectrogram(...), ref=np.max)`."""
    return _librosa(rate, {"dct": False} | dict(given)) | {"dct": False, "relative_to_max": True}


def _whisper(rate: int, given: Given) -> dict[str, Any]:
    """Match `log_mel_spectrogram`, whose last step is in `SCALINGS`."""
    own = {"fft_size": 400, "dct": False}
    changes = {"padding": "reflect", "frame_step": 160, "drop_last_frame": True, "filters": 80}
    return own | _librosa(rate, own | dict(given)) | changes


def _kaldi(rate: int, given: Given) -> dict[str, Any]:
    """Match `compute-fbank-feats --dither=0`, or with `dct` the MFCCs without their energy."""
    length = given.get("frame_length", rate * 25 // 1000)
    return {
        "gain": 32768.0,
        "remove_dc": True,
        "preemphasis_first": True,
        "frame_length": length,
        "frame_step": rate // 100,
        "window": "povey",
        "periodic": False,
        "fft_size": 1 << int(length - 1).bit_length(),
        "divide_power": False,
        "filters": 23,
        "low_hz": 20.0,
        "slopes": "mel",
        "snap_to_bins": False,
        "floor": float(np.finfo(np.float32).eps),
        "floor_mode": "max",
        "dct": False,
    } | ({"coefficients": 13, "lifter": 22} if given.get("dct") else {})


def _torchaudio(rate: int, given: Given) -> dict[str, Any]:
    """Match `transforms.MFCC`, which without decibels has `log_mels=True`."""
    fft_size = given.get("fft_size", 400)
    length = given.get("frame_length", fft_size)
    settings = _librosa(rate, given) | {
        "padding": "reflect",
        "frame_length": length,
        "frame_step": (length or 0) // 2,
        "fft_size": fft_size,
        "high_hz": rate // 2,
        "mel_scale": "htk",
        "last_bin_hz": rate // 2,
        "unit_area": False,
        "coefficients": 40 if given.get("dct", True) else None,
    }
    if not given.get("decibels", True):
        settings |= {"floor": 1e-6, "floor_mode": "add", "dynamic_range": None}
    return settings


def _torchaudio_mel(rate: int, given: Given) -> dict[str, Any]:
    """Match `transforms.MelSpectrogram`, and with decibels `AmplitudeToDB` after it."""
    decibels = given.get("decibels", False)
    given = {"decibels": decibels, "dct": False} | dict(given)
    log = decibels or "floor" in given
    return _torchaudio(rate, given) | {
        "log": log,
        "decibels": decibels,
        "dynamic_range": None,
        "dct": False,
    }


def _tensorflow_common(given: Given) -> dict[str, Any]:
    if not {"frame_length", "frame_step"} <= given.keys():
        raise InputError(
            "MFCC: this library has no default frames; give frame_length and frame_step in samples"
        )
    return {
        "preemphasis": 0.0,
        "window": "hann",
        "fft_size": 1 << int(given["frame_length"] - 1).bit_length(),
        "magnitude": True,
        "divide_power": False,
        "slopes": "mel",
        "snap_to_bins": False,
        "dct_scale": "htk",
    }


def _tensorflow(rate: int, given: Given) -> dict[str, Any]:
    """Match the ops `AudioSpectrogram`, with squared magnitudes, and `Mfcc`, which takes roots."""
    return _tensorflow_common(given) | {
        "filters": 40,
        "low_hz": 20.0,
        "high_hz": 4000.0,
        "skip_lowest_bin": True,
        "floor": 1e-12,
        "floor_mode": "max",
        "coefficients": 13 if given.get("dct", True) else None,
    }


def _tf_signal(rate: int, given: Given) -> dict[str, Any]:
    """Match abs(`stft`), a mel weight matrix, a log and `mfccs_from_log_mel_spectrograms`."""
    return _tensorflow_common(given) | {
        "periodic": given["frame_length"] % 2 == 0,  # its windows of odd length are symmetric
        "cut_frames": True,
        "filters": 20,
        "low_hz": 125.0,
        "high_hz": 3800.0,
        "last_bin_hz": rate / 2,
        "floor": 1e-6,
    }


def _cmsis_dsp(rate: int, given: Given) -> dict[str, Any]:
    """Match `arm_mfcc_f32` on each frame, with tables from the `cmsisdsp.mfcc` module."""
    return _tf_signal(rate, given) | {
        "window": "hamming",
        "low_hz": 64.0,
        "high_hz": None,
        "coefficients": 13 if given.get("dct", True) else None,
    }


#: Each library's defaults, where they differ from ours, given the sample rate and what was set.
PRESETS: dict[str, Callable[[int, Given], dict[str, Any]]] = {
    "dac": lambda rate, given: {},
    "python_speech_features": _python_speech_features,
    "librosa": _librosa,
    "tensorflow": _tensorflow,
    "tf.signal": _tf_signal,
    "torchaudio": _torchaudio,
    "torchaudio_mel": _torchaudio_mel,
    "librosa_max": _librosa_max,
    "cmsis-dsp": _cmsis_dsp,
    "kaldi": _kaldi,
    "whisper": _whisper,
}
#: A preset's own mean and deviation. Whisper's (log₁₀ E + 4) / 4 is (decibels + 40) / 40.
SCALINGS = {"whisper": (-40.0, 40.0)}


def choose(preset: str, settings: Mapping[str, Any]) -> Design:
    """Return a preset's design with some of its settings replaced.

    Raises:
        InputError: A setting is unknown, unusable, or could mean two things.
    """
    known = {field.name: field.type for field in fields(Design)}
    for name, value in settings.items():
        if name not in known:
            close = get_close_matches(name.lower(), known, 1, 0.4)
            hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
            raise InputError(f"MFCC: unknown setting {name!r}; {hint}")
        check_type(name, value, known[name])
    if not isinstance(preset, str) or preset not in PRESETS:
        raise InputError(f"MFCC: unknown preset {preset!r}; choose from {', '.join(PRESETS)}")
    if "sample_rate" not in settings:
        raise InputError("MFCC: sample_rate is missing; give it in Hz")
    design = Design(**PRESETS[preset](settings["sample_rate"], settings) | dict(settings))
    if design.magnitude and design.decibels and "decibel_factor" not in settings:
        raise InputError(
            "MFCC: libraries take decibels of a magnitude in two ways; set decibel_factor = 20 for "
            'AmplitudeToDB("magnitude") or amplitude_to_db, or decibel_factor = 10 for '
            'AmplitudeToDB("power"), power_to_db or an MFCC transform'
        )
    return design
