"""Training data as padded batches: plain features, or audio with its intervals under noise."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.errors import InputError
from starreach.datasets import Dataset
from starreach.layers.mfcc_design import Design

#: A clip is framed from this many starting points, and each epoch draws one.
SHIFTS = 8
#: Each epoch also scales a clip, and so its noise, by a factor whose log has this deviation.
GAIN_SPREAD = 0.3


@dataclass(frozen=True)
class Batch:
    """`values` is [batch, time, feature]. They are the features themselves."""

    values: Tensor
    lengths: Tensor
    labels: Tensor

    def features(self) -> Tensor:
        return self.values

    def bounds(self, db: float) -> tuple[Tensor, Tensor]:
        raise InputError("provable training needs a recipe with an audio front end")


@dataclass(frozen=True)
class AudioBatch(Batch):
    """`values` are the bands' amplitudes ‖Ms‖. Noise at 0 dB moves each by at most `reach`."""

    reach: Tensor
    floor: float

    def features(self) -> Tensor:
        return self._log_energy(self.values)

    def bounds(self, db: float) -> tuple[Tensor, Tensor]:
        """The features' intervals, from ‖Ms‖ − ‖Mδ‖ ≤ ‖M(s + δ)‖ ≤ ‖Ms‖ + ‖Mδ‖."""
        rho = self.reach * 10 ** (db / 20)
        return self._log_energy((self.values - rho).relu()), self._log_energy(self.values + rho)

    def _log_energy(self, amplitude: Tensor) -> Tensor:
        return (amplitude.square() + self.floor).log()


class Examples:
    """Labelled sequences. Each has one or more `views`, of which the first is the unaltered one."""

    #: How far augmentation moves a feature. Standardising by less would let it drown the data.
    jitter = 0.0

    def __init__(self, data: Dataset) -> None:
        if data.labels is None:
            raise InputError("training needs data with labels")
        self.labels = torch.from_numpy(data.labels)
        self.views = [
            [torch.tensor(view, dtype=torch.float32) for view in self._views(x, name)]
            for x, name in zip(data.sequences, data.names, strict=True)
        ]
        self.lengths = np.array([len(views[0]) for views in self.views])

    def __len__(self) -> int:
        return len(self.views)

    def _views(self, x: Array, name: str) -> list[Array]:
        if x.ndim != 2:
            raise InputError(f"this recipe takes [time, feature] sequences; sample {name} is not")
        return [x]

    def batch(self, at: Ints, rng: np.random.Generator | None = None) -> Batch:
        """The samples at these positions: as they are, or with `rng` a random view of each."""
        rows = [self.views[i][rng.integers(len(self.views[i])) if rng else 0] for i in at]
        lengths = torch.tensor([len(row) for row in rows])
        return Batch(pad_sequence(rows, batch_first=True), lengths, self.labels[at])

    def split(self, size: int, rng: np.random.Generator | None = None) -> list[Ints]:
        """One epoch's batches. Similar lengths go together, so that little is padding."""
        blur = rng.lognormal(0, 0.2, len(self)) if rng else 1
        order = np.argsort(self.lengths * blur, kind="stable")
        starts = np.arange(0, len(self), size)
        return [order[i : i + size] for i in (rng.permutation(starts) if rng else starts)]


class AudioExamples(Examples):
    """Clips behind a front end. It has no weights, so it is applied once, up to the log."""

    jitter = 2 * GAIN_SPREAD

    def __init__(self, data: Dataset, design: Design) -> None:
        if data.sample_rate != design.sample_rate:
            found = f"is at {data.sample_rate} Hz" if data.sample_rate else "is not audio"
            raise InputError(f"this recipe takes {design.sample_rate} Hz audio; the data {found}")
        self.design = design
        self._spectrum, self._bands = design.spectrum(), design.bands()
        super().__init__(data)
        peaks = [np.abs(x).max() for x in data.sequences]
        self._reach = torch.tensor(np.outer(peaks, noise_gain(design)), dtype=torch.float32)

    def _views(self, x: Array, name: str) -> list[Array]:
        length, step = self.design.frame_length, self.design.frame_step
        if len(x) < length:
            raise InputError(f"clip {name} has {len(x)} samples, fewer than one frame of {length}")
        frames = sliding_window_view(x, length)
        return [
            np.sqrt((frames[start::step] @ self._spectrum.T) ** 2 @ self._bands.T)
            for start in range(0, min(step, len(frames)), -(-step // SHIFTS))
        ]

    def batch(self, at: Ints, rng: np.random.Generator | None = None) -> Batch:
        plain = super().batch(at, rng)
        gains = rng.lognormal(0, GAIN_SPREAD, len(at)) if rng else np.ones(len(at))
        gain = torch.tensor(gains, dtype=torch.float32)[:, None, None]
        values, reach = gain * plain.values, gain * self._reach[at][:, None]
        return AudioBatch(values, plain.lengths, plain.labels, reach, self.design.floor)


def noise_gain(design: Design) -> Floats:
    """For each band, a bound on ‖Mδ‖ over |δ| ≤ 1: bin by bin, or by M's largest singular value."""
    matrices = np.sqrt(design.bands())[:, :, None] * design.spectrum()
    by_bins = np.linalg.norm(np.abs(matrices).sum(axis=2), axis=1)
    by_norm = np.linalg.norm(matrices, 2, axis=(1, 2)) * np.sqrt(design.frame_length)
    return np.asarray(np.minimum(by_bins, by_norm))
