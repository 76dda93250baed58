"""Audio files, read and written through soundfile. Nothing is resampled or mixed down."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.datasets.dataset import Dataset

_PCM_BITS = {"PCM_S8": 8, "PCM_U8": 8, "PCM_16": 16, "PCM_24": 24, "PCM_32": 32}


def read_clips(
    folder: Path, names: Sequence[str], labels: Any, class_names: Iterable[str] | None = None
) -> Dataset:
    """The files `names` under `folder`, as floats in [−1, 1]. They must share one sample rate."""
    import soundfile

    clips, steps = [], []
    for name in names:
        with soundfile.SoundFile(folder / name) as file:
            clips.append(file.read(dtype="float32"))
            steps.append(2.0 ** (1 - _PCM_BITS[file.subtype]))
            rate = file.samplerate
    return Dataset(
        clips, labels, class_names=class_names, names=names, sample_rate=rate, pcm_steps=steps
    )


def write_wav(path: str | Path, samples: Array, sample_rate: int) -> None:
    """Write one clip as a float WAV, which keeps every bit: PCM would round small noise away."""
    import soundfile

    x = np.atleast_1d(np.squeeze(samples))
    subtype = "FLOAT" if x.dtype == np.float32 else "DOUBLE"
    if x.ndim > 2:
        raise InputError(f"a clip is [samples] or [samples, channel], not {list(x.shape)}")
    soundfile.write(path, x, sample_rate, subtype, format="WAV")
