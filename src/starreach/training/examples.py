"""A recipe's data as features: plain ones, or those of audio with their intervals under noise."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError
from starreach.datasets import Dataset
from starreach.layers.mfcc_design import Design

#: A clip is framed from this many starting points, and each epoch draws one.
SHIFTS = 8
#: Each epoch also scales a clip, and so its noise, by a factor whose log has this deviation.
GAIN_SPREAD = 0.3


class Features(NamedTuple):
    """Each is [time, feature]."""

    clean: Array
    lower: Array
    upper: Array


class Examples:
    """Labelled sequences. Each has one or more `views`, of which the first is the unaltered one."""

    #: How far augmentation moves a feature. Standardising by less would let it drown the data.
    jitter = 0.0

    def __init__(self, data: Dataset) -> None:
        if data.labels is None:
            raise InputError("training needs data with labels")
        self.labels = data.labels
        self.views = list(map(self._views, data.sequences, data.names))

    def _views(self, x: Array, name: str) -> list[Array]:
        if x.ndim != 2:
            raise InputError(f"this recipe takes [time, feature] sequences; sample {name} is not")
        return [x]

    def features(
        self, db: float | None = None, rng: np.random.Generator | None = None
    ) -> list[Features]:
        """Of every sample: as it is, or with `rng` of a random view."""
        return [Features(x, x, x) for x, *_ in self.views]


class AudioExamples(Examples):
    """Clips behind a front end. It has no weights, so it is applied once, up to the log.

    A view holds the bands' amplitudes ‖Ms‖.
    """

    jitter = 2 * GAIN_SPREAD

    def __init__(self, data: Dataset, design: Design) -> None:
        if data.sample_rate != design.sample_rate:
            found = f"is at {data.sample_rate} Hz" if data.sample_rate else "is not audio"
            raise InputError(f"this recipe takes {design.sample_rate} Hz audio; the data {found}")
        self.design = design
        self._spectrum, self._bands = design.spectrum(), design.bands()
        super().__init__(data)
        #: Noise at 0 dB moves each clip's amplitudes by at most this.
        self._reach = np.outer([np.abs(x).max() for x in data.sequences], noise_gain(design))

    def _views(self, x: Array, name: str) -> list[Array]:
        length, step = self.design.frame_length, self.design.frame_step
        if len(x) < length:
            raise InputError(f"clip {name} has {len(x)} samples, fewer than one frame of {length}")
        frames = sliding_window_view(x, length)
        return [
            np.sqrt((frames[start::step] @ self._spectrum.T) ** 2 @ self._bands.T).astype("f4")
            for start in range(0, min(step, len(frames)), -(-step // SHIFTS))
        ]

    def features(
        self, db: float | None = None, rng: np.random.Generator | None = None
    ) -> list[Features]:
        """The intervals come from ‖Ms‖ − ‖Mδ‖ ≤ ‖M(s + δ)‖ ≤ ‖Ms‖ + ‖Mδ‖."""
        level, found = 0.0 if db is None else 10 ** (db / 20), []
        for views, reach in zip(self.views, level * self._reach, strict=True):
            view = views[rng.integers(len(views)) if rng else 0]
            gain = rng.lognormal(0, GAIN_SPREAD) if rng else 1.0
            amplitudes = gain * np.array([view, (view - reach).clip(min=0), view + reach])
            found.append(Features(*np.log(amplitudes**2 + self.design.floor).astype("f4")))
        return found


def noise_gain(design: Design) -> Floats:
    """For each band, a bound on ‖Mδ‖ over |δ| ≤ 1: bin by bin, or by M's largest singular value."""
    matrices = np.sqrt(design.bands())[:, :, None] * design.spectrum()
    by_bins = np.linalg.norm(np.abs(matrices).sum(axis=2), axis=1)
    by_norm = np.linalg.norm(matrices, 2, axis=(1, 2)) * np.sqrt(design.frame_length)
    return np.asarray(np.minimum(by_bins, by_norm))
