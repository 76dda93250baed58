"""Data sets of audio clips: finding their files, and fitting the clips to a model.

`base.audio` decodes each file. A data set keeps the recordings as they were read, so that a clip is
resampled only once, and so that the claim can say what was done to it.
"""

import io
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from starreach.base import spool
from starreach.base.arrays import Array, Floats
from starreach.base.audio import SUFFIXES, Audio, counted_size, read_audio
from starreach.base.errors import InputError
from starreach.base.files import write_atomically
from starreach.datasets.dataset import Dataset, class_name
from starreach.datasets.options import ReadOptions

#: Audio that soundfile cannot read. A folder that has any is refused, not read in part.
_UNREADABLE = (".m4a", ".aac", ".wma", ".webm", ".amr", ".mp4", ".3gp", ".mka", ".wv", ".ape")
#: How far past the end of its file a listed segment may end, since people round times.
_ROUNDED_SECONDS = 0.05


def read_clips(
    folder: Path,
    files: Sequence[str],
    options: ReadOptions,
    segments: Floats | None = None,
    **answers: Any,
) -> Dataset:
    """Read audio files as one data set.

    Clips of different rates are brought to the highest, and those with different numbers of
    channels to one channel, until `fit_audio` is told what the model takes.

    Args:
        folder: The folder that the paths are relative to.
        files: The path of each clip, which is also its name.
        options: The limit on the size.
        segments: The start and end of each clip within its file in seconds, [clips, 2].
        **answers: The labels or targets, as keywords of `Dataset`.
    """
    clips: list[Audio] = []
    names, size = list(files), 0
    for i, name in enumerate(files):
        if i == 0 or name != files[i - 1]:
            whole = read_audio(_locate(folder, name), options.max_bytes, size)
        clips.append(whole if segments is None else _segment(whole, name, *segments[i]))
        if segments is not None:
            names[i] += f" from {segments[i, 0]:g} s"
        options.check_size(size := size + counted_size(clips[-1].samples.nbytes))
    rate, mono = max(clip.rate for clip in clips), len({clip.channels for clip in clips}) > 1
    options.check_size(sum(counted_size(clip.samples.nbytes * rate // clip.rate) for clip in clips))
    return Dataset(
        [(clip.mono() if mono else clip).resampled(rate).samples for clip in clips],
        **answers,
        names=names,
        sample_rate=rate,
        pcm_steps=[clip.pcm_step for clip in clips],
        recordings=clips,
    )


def _segment(whole: Audio, name: str, start: float, end: float) -> Audio:
    """Cut a recording between two times in seconds. The end may be infinite, or rounded up."""
    duration = len(whole.samples) / whole.rate
    if not 0 <= start < min(end, duration) or duration + _ROUNDED_SECONDS < end < np.inf:
        raise InputError(
            f"{name} lasts {duration:g} s, so it has no part from {start:g} to {end:g} s; give "
            "these times in seconds, or remove their columns to read every file whole"
        )
    first, last = round(start * whole.rate), round(min(end, duration) * whole.rate)
    parts = map(np.copy, spool.blocks(whole.samples[first:last]))
    return replace(whole, samples=spool.spooled(parts))


def fit_audio(
    data: Dataset, sample_rate: int | None = None, *, mono: bool = False, length: int | None = None
) -> Dataset:
    """Bring clips to the format that a model takes. `Dataset.conversions` says what was done.

    Args:
        data: Any data set. One that has no sample rate is returned as it is.
        sample_rate: The model's rate in Hz, or None if it is not known.
        mono: Whether the model takes one channel, so that audio files are mixed down.
        length: The number of samples that the model takes, if that is fixed. A clip of at least
            half of it is padded with silence at its end. Any other is left as it is.

    Returns:
        The converted data set, or `data` itself if it already fits.

    Raises:
        InputError: The clips have several rates and none is given, or the data has another rate
            and cannot be resampled.

    Example:
        >>> clips = Dataset([np.ones(700)], sample_rate=8000)
        >>> print(*fit_audio(clips, 16000, length=1600).conversions, sep="\\n")
        The clip was resampled from 8000 Hz to 16000 Hz.
        The clip was padded with silence to 1600 samples.
    """
    if data.sample_rate is None:
        return data
    rate, first = sample_rate or data.sample_rate, data.sequences[0]
    recordings = data.recordings
    if recordings is None:
        if first.ndim == 1:
            recordings = [Audio(x, data.sample_rate) for x in data.sequences]
        elif rate == data.sample_rate:
            return data
        else:
            raise InputError(
                f"the data has a sample rate of {data.sample_rate} Hz but the model expects {rate} "
                "Hz; resample it first, since only audio files and arrays with one axis are"
            )
    rates = sorted({recording.rate for recording in recordings})
    if sample_rate is None and len(rates) > 1:
        raise InputError(
            f"the clips have sample rates of {' and '.join(map(str, rates))} Hz; give the model's "
            "with `sample_rate=`"
        )
    clips = data.sequences
    if rate != data.sample_rate or (mono and first.ndim > 1):
        mono = mono or first.ndim == 1
        clips = [(own.mono() if mono else own).resampled(rate).samples for own in recordings]
    if length is not None and any(length / 2 <= len(x) < length for x in clips):
        clips = [_padded(x, length) if length / 2 <= len(x) < length else x for x in clips]
    if clips is data.sequences:
        return data
    for what, values in {"targets": data.targets or [], **data.extras}.items():
        for own, old, new in zip(values, data.sequences, clips, strict=False):
            if own.shape[:1] == old.shape[:1] != new.shape[:1]:
                raise InputError(
                    f"the model takes {len(new)} samples at {rate} Hz for a clip of {len(old)} at "
                    f"{data.sample_rate} Hz, whose {what} follow its samples; convert both first"
                )
    return data.replace(sequences=clips, sample_rate=rate, recordings=recordings)


def _padded(x: Array, length: int) -> Array:
    return np.concatenate([x, np.zeros((length - len(x), *x.shape[1:]), x.dtype)])


def list_clips(folder: Path, pattern: str = "*") -> list[str]:
    """List the audio files that match a pattern, relative to the folder and sorted.

    Hidden files are left out, and so are the counterexamples in any results folder.

    Raises:
        InputError: There is audio that cannot be read, with no converted copy beside it.
    """
    is_results = cache(is_results_folder)
    paths = [
        path
        for path in (path.relative_to(folder) for path in folder.glob(pattern))
        if not any(map(is_hidden, path.parts))
        and not any(is_results(folder / parent) for parent in path.parents[:-1])
    ]
    clips = [path for path in paths if path.suffix.lower() in SUFFIXES]
    converted = {path.with_suffix("") for path in clips}
    for path in sorted(paths):
        if path.suffix.lower() in _UNREADABLE and path.with_suffix("") not in converted:
            raise InputError(f"{path} is in a format that cannot be read; convert it to WAV")
    return sorted((path.as_posix() for path in clips), key=class_name)


def is_results_folder(folder: Path) -> bool:
    """Tell whether starreach wrote this folder. Its manifest names the release in every format."""
    manifest = folder / "manifest.json"
    return manifest.is_file() and b'"starreach":' in manifest.read_bytes()


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _locate(folder: Path, name: str) -> Path:
    """Find a file, even if the name and the disk compose their accents differently."""
    path = folder
    for part in Path(name).parts:
        if not (path / part).exists() and path.is_dir():
            part = next((p for p in os.listdir(path) if class_name(p) == class_name(part)), part)
        path /= part
    if not path.is_file():
        raise InputError(f"the audio file {name!r} is not in {folder.resolve()}")
    return path


def write_wav(path: str | Path, samples: Array, sample_rate: int) -> None:
    """Write one clip as a float WAV, which keeps every bit: PCM would round small noise away."""
    import soundfile

    x = np.atleast_1d(np.squeeze(samples))
    if x.ndim > 2:
        raise InputError(f"a clip is [samples] or [samples, channel], not {list(x.shape)}")
    wav = io.BytesIO()
    soundfile.write(
        wav, x, sample_rate, "FLOAT" if x.dtype == np.float32 else "DOUBLE", format="WAV"
    )
    write_atomically(path, wav.getvalue(), sync=False)
