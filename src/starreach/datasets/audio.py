"""Audio files, read and written through soundfile. Nothing is resampled or mixed down."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from starreach.base.arrays import Array
from starreach.base.audio import SUFFIXES, read_audio
from starreach.base.errors import InputError
from starreach.datasets.dataset import Dataset, class_name
from starreach.datasets.options import Options

#: Audio that soundfile cannot read. A folder that has any is refused, not read in part.
_UNREADABLE = (".m4a", ".aac", ".wma", ".webm", ".amr", ".mp4", ".3gp", ".mka", ".wv", ".ape")


def read_clips(folder: Path, names: Sequence[str], options: Options, **answers: Any) -> Dataset:
    """The files `names` under `folder` as floats in [−1, 1], [samples] or [samples, channel]."""
    clips, size = [], 0
    for name in names:
        clips.append(clip := read_audio(_locate(folder, name), options.max_bytes, size))
        size += clip.samples.nbytes
        if (clip.rate, clip.channels) != (clips[0].rate, clips[0].channels):
            raise InputError(
                f"{name} has {_describe(clip.rate, clip.channels)} but {names[0]} has "
                f"{_describe(clips[0].rate, clips[0].channels)}; convert the clips to one format"
            )
    return Dataset(
        [clip.samples for clip in clips],
        **answers,
        names=names,
        sample_rate=clips[0].rate if clips else None,
        pcm_steps=[clip.pcm_step for clip in clips],
    )


def read_clip(path: Path, options: Options) -> Dataset:
    return read_clips(path.parent, [path.name], options)


def list_clips(folder: Path, pattern: str = "*") -> list[str]:
    """The audio files that match, relative to the folder and sorted. Hidden ones are left out."""
    found = (path.relative_to(folder) for path in folder.glob(pattern))
    paths = [path for path in found if not any(map(is_hidden, path.parts))]
    clips = [path for path in paths if path.suffix.lower() in SUFFIXES]
    converted = {path.with_suffix("") for path in clips}
    for path in sorted(paths):
        if path.suffix.lower() in _UNREADABLE and path.with_suffix("") not in converted:
            raise InputError(f"{path} is in a format that cannot be read; convert it to WAV")
    return sorted((path.as_posix() for path in clips), key=class_name)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _locate(folder: Path, name: str) -> Path:
    """The file, even if the name and the disk compose their accents differently."""
    path = folder
    for part in Path(name).parts:
        if not (path / part).exists() and path.is_dir():
            part = next((p for p in os.listdir(path) if class_name(p) == class_name(part)), part)
        path /= part
    if not path.is_file():
        raise InputError(f"the audio file {name!r} is not in {folder.resolve()}")
    return path


def check_format(data: Dataset, sample_rate: int | None, channels: int | None = None) -> None:
    """Refuse clips whose rate or number of channels is not the one given."""
    if data.sample_rate is None:
        return
    if sample_rate not in (None, data.sample_rate):
        raise InputError(
            f"the clips have a sample rate of {data.sample_rate} Hz but the model expects "
            f"{sample_rate} Hz; resample them first"
        )
    found = int(np.prod(data.sequences[0].shape[1:]))
    if channels not in (None, found):
        raise InputError(
            f"the clips have {found} channels but the model expects {channels}; convert them first"
        )


def write_wav(path: str | Path, samples: Array, sample_rate: int) -> None:
    """Write one clip as a float WAV, which keeps every bit: PCM would round small noise away."""
    import soundfile

    x = np.atleast_1d(np.squeeze(samples))
    if x.ndim > 2:
        raise InputError(f"a clip is [samples] or [samples, channel], not {list(x.shape)}")
    # Through memory, so that a full disk is an OSError like that of any other file.
    wav = io.BytesIO()
    soundfile.write(
        wav, x, sample_rate, "FLOAT" if x.dtype == np.float32 else "DOUBLE", format="WAV"
    )
    Path(path).write_bytes(wav.getvalue())


def _describe(rate: int, channels: int) -> str:
    return f"a sample rate of {rate} Hz and {channels} channel{'s' * (channels > 1)}"
