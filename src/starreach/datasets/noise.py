"""White, brown and pink noise, as the centroid and slope of its mel spectrum over time.

This is the data of section 5.2 of Pal and Johnson (FMAS 2023): half a second at 44.1 kHz, which
makes 48 frames of 30 ms every 10 ms.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from starreach.base.arrays import Array, Floats

RATE = 44_100
SAMPLES = RATE // 2
#: Power falls as frequency to this exponent.
COLOURS = {"white": 0, "brown": 2, "pink": 1}
_FRAME, _STEP, _BANDS = 1323, 441, 32


def waveforms(colour: str, count: int, rng: np.random.Generator) -> Array:
    """Draw [count, SAMPLES] of coloured noise that is flat under 20 Hz and has a peak of 1."""
    from scipy import fft

    frequency = np.maximum(fft.rfftfreq(SAMPLES, 1 / RATE), 20)
    gain = (frequency ** (-COLOURS[colour] / 2)).astype(np.float32)
    white = rng.standard_normal((count, frequency.size, 2), np.float32).view(np.complex64)[..., 0]
    x: Array = fft.irfft(white * gain, SAMPLES)
    x /= abs(x).max(axis=1, keepdims=True)
    return x


def features(x: Array) -> Array:
    """Return the mel spectrum's centroid in Hz and its least-squares slope, as [..., frame, 2]."""
    from scipy import fft

    window = np.hamming(_FRAME + 1)[:-1].astype(np.float32)
    frames = sliding_window_view(x, _FRAME, axis=-1)[..., ::_STEP, :]
    spectrum = fft.rfft(frames * (window / window.sum()))
    centres, filters = _mel_filters()
    mel = (spectrum.real**2 + spectrum.imag**2) @ filters.astype(np.float32)
    offset = centres - centres.mean()
    centroid = mel @ centres / mel.sum(axis=-1)
    return np.stack([centroid, mel @ offset / (offset @ offset)], axis=-1).astype(np.float32)


def _mel_filters() -> tuple[Floats, Floats]:
    """Return the bands' centres in Hz, and their triangles of unit area as [bin, band]."""
    edges = np.geomspace(700, 700 + RATE / 2, _BANDS + 2) - 700
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    f = np.fft.rfftfreq(_FRAME, 1 / RATE)[:, None]
    triangles = np.minimum((f - left) / (centre - left), (right - f) / (right - centre))
    return centre, np.maximum(triangles, 0) * 2 / (right - left)
