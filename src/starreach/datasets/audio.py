"""Audio files, read and written through soundfile. Nothing is resampled or mixed down."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.datasets.dataset import Dataset
from starreach.datasets.options import Options

SUFFIXES = (".wav", ".flac", ".aiff", ".aif", ".ogg", ".mp3")
#: The bits of each integer format. μ-law and A-law have those of their finest step.
_BITS = {"PCM_S8": 8, "PCM_U8": 8, "PCM_16": 16, "PCM_24": 24, "PCM_32": 32, "ULAW": 13, "ALAW": 12}


def read_clips(folder: Path, names: Sequence[str], options: Options, **answers: Any) -> Dataset:
    """The files `names` under `folder` as floats in [−1, 1], [samples] or [samples, channel]."""
    import soundfile

    clips, steps, formats, size = [], [], [], 0
    for name in names:
        if not (folder / name).is_file():
            raise InputError(f"the audio file {name!r} is not in {folder.resolve()}")
        try:
            with soundfile.SoundFile(folder / name) as file:
                formats.append((file.samplerate, file.channels))
                if formats[-1] != formats[0]:
                    raise InputError(
                        f"{name} has {_describe(*formats[-1])} but {names[0]} has "
                        f"{_describe(*formats[0])}; convert the clips to one format"
                    )
                dtype = np.dtype("float64" if file.subtype in ("PCM_32", "DOUBLE") else "float32")
                size += file.frames * file.channels * dtype.itemsize
                options.check_size(size)
                clips.append(file.read(file.frames, dtype=dtype.name))
                steps.append(2.0 ** (1 - _BITS[file.subtype]) if file.subtype in _BITS else 0.0)
                if _cut_short(file.extra_info):
                    raise InputError(f"{name} is damaged: it is shorter than its header says")
        except (soundfile.LibsndfileError, TypeError) as error:
            cause = getattr(error, "error_string", "it has no header")
            raise InputError(f"{name} is damaged, empty or not audio ({cause})") from error
    rate = formats[0][0] if formats else None
    return Dataset(clips, **answers, names=names, sample_rate=rate, pcm_steps=steps)


def read_clip(path: Path, options: Options) -> Dataset:
    return read_clips(path.parent, [path.name], options)


def list_clips(folder: Path, pattern: str = "*") -> list[str]:
    """The audio files that match, relative to the folder and sorted. Hidden ones are left out."""
    paths = (path.relative_to(folder) for path in folder.glob(pattern))
    return sorted(
        path.as_posix()
        for path in paths
        if path.suffix.lower() in SUFFIXES and not any(p.startswith(".") for p in path.parts)
    )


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


def _cut_short(log: str) -> bool:
    """libsndfile reads what is left of a cut file, and only logs the length that it expected."""
    claim = re.search(r"^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)", log, re.MULTILINE)
    # A writer to a pipe cannot know the length, and claims about 2 or 4 GiB.
    return claim is not None and int(claim[2]) < int(claim[1]) < 0x7F000000
