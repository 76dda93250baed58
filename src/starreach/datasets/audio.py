"""Audio files, read and written through soundfile. Nothing is resampled or mixed down."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.datasets.dataset import Dataset, class_name
from starreach.datasets.options import Options
from starreach.datasets.truncation import is_cut_short

SUFFIXES = [".wav", ".flac", ".aiff", ".aif", ".ogg", ".mp3", ".opus", ".oga", ".aifc", ".au"]
SUFFIXES += [".caf", ".sph", ".w64", ".rf64", ".wave"]
#: Audio that soundfile cannot read. A folder that has any is refused, not read in part.
_UNREADABLE = (".m4a", ".aac", ".wma", ".webm", ".amr", ".mp4", ".3gp", ".mka", ".wv", ".ape")
_BLOCK = 2**20
_UNKNOWN_FRAMES = 2**63 - 1
#: The bits of each integer format. μ-law and A-law have those of their finest step.
_BITS = {"PCM_S8": 8, "PCM_U8": 8, "PCM_16": 16, "PCM_24": 24, "PCM_32": 32, "ULAW": 13, "ALAW": 12}


def read_clips(folder: Path, names: Sequence[str], options: Options, **answers: Any) -> Dataset:
    """The files `names` under `folder` as floats in [−1, 1], [samples] or [samples, channel]."""
    import soundfile

    class Forward(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            return False  # soundfile would seek after each read, which fails at an unknown length

    clips, steps, formats, size = [], [], [], 0
    for name in names:
        path = _locate(folder, name)
        try:
            with Forward(os.fsencode(path) if os.name == "posix" else path) as file:
                formats.append((file.samplerate, file.channels))
                if formats[-1] != formats[0]:
                    raise InputError(
                        f"{name} has {_describe(*formats[-1])} but {names[0]} has "
                        f"{_describe(*formats[0])}; convert the clips to one format"
                    )
                dtype = np.dtype("float64" if file.subtype in ("PCM_32", "DOUBLE") else "float32")
                if file.frames != _UNKNOWN_FRAMES:
                    options.check_size(size + file.frames * file.channels * dtype.itemsize)
                blocks: list[Array] = []
                while not blocks or len(blocks[-1]):
                    frames = min(file.frames, _BLOCK // file.channels)
                    blocks.append(file.read(frames, dtype=dtype.name))
                    size += blocks[-1].nbytes
                    options.check_size(size)
                clips.append(np.concatenate(blocks))
                steps.append(2.0 ** (1 - _BITS[file.subtype]) if file.subtype in _BITS else 0.0)
                if is_cut_short(path, file, len(clips[-1])):
                    raise InputError(f"{name} is damaged: only a part of it can be read")
        except (soundfile.LibsndfileError, TypeError) as error:
            cause = getattr(error, "error_string", "it has no header")
            raise InputError(f"{name} is damaged, empty or not audio ({cause})") from error
    rate = formats[0][0] if formats else None
    return Dataset(clips, **answers, names=names, sample_rate=rate, pcm_steps=steps)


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
