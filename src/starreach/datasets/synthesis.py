"""A small formant synthesiser that says the English digits at 8 kHz.

A pulse train and a hiss each pass through resonators whose frequencies glide between the targets
of a word's sounds. The result is machine-like, but needs no recording and no licence.
"""

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats

RATE = 8000
PCM_STEP = 2.0**-15


class Sound(NamedTuple):
    """Three formants in Hz, the levels of voice and hiss, and the hiss's centre and width in Hz."""

    f1: float
    f2: float
    f3: float
    voice: float
    hiss: float = 0
    centre: float = 2500
    width: float = 3000


_SOUNDS = {
    "ee": Sound(290, 2250, 2950, 0.7),
    "i": Sound(420, 1900, 2550, 1),
    "ay": Sound(470, 2000, 2600, 1),
    "e": Sound(580, 1700, 2500, 1),
    "ah": Sound(730, 1200, 2450, 1),
    "uh": Sound(620, 1200, 2450, 1),
    "aw": Sound(480, 800, 2400, 1),
    "oh": Sound(480, 1000, 2300, 0.8),
    "ue": Sound(340, 1650, 2300, 1),
    "oo": Sound(330, 1000, 2250, 0.7),
    "schwa": Sound(480, 1500, 2500, 0.5),
    "w": Sound(310, 650, 2250, 0.35),
    "r": Sound(420, 1200, 1600, 0.7),
    "n": Sound(250, 1500, 2500, 0.25),
    "v": Sound(260, 1200, 2300, 0.1, 0.01),
    "z": Sound(260, 1600, 2600, 0.15, 0.03, 3700, 700),
    "s": Sound(350, 1600, 2600, 0, 0.05, 3700, 700),
    "f": Sound(400, 1000, 2300, 0, 0.02),
    "th": Sound(350, 1400, 2500, 0, 0.02),
    "t": Sound(350, 1800, 2600, 0, 0.12, 3000, 1500),
    "k": Sound(350, 2000, 2400, 0, 0.05, 2000, 600),
    "stop": Sound(300, 2000, 2600, 0, 0.002),
}
#: Each digit's sounds, and the milliseconds that each lasts.
_WORDS = (
    "z:70 i:120 r:90 oh:150 oo:70",
    "w:100 uh:170 n:130",
    "t:70 ue:130 oo:150",
    "th:50 r:90 i:60 ee:190",
    "f:60 aw:220 r:120",
    "f:50 ah:200 e:80 i:40 v:80",
    "s:110 i:110 stop:70 k:25 s:120",
    "s:80 e:120 v:60 schwa:80 n:110",
    "ay:140 ee:70 stop:80 t:50",
    "n:80 ah:170 e:70 i:60 n:110",
)
_HOP, _FRAME = 32, 256


def say(digit: int, rng: np.random.Generator) -> Array:
    """Say a digit once in 16-bit steps, with a random pitch, pace, vocal tract and loudness."""
    from scipy.signal import ShortTimeFFT, lfilter, windows

    word = [sound.split(":") for sound in _WORDS[digit].split()]
    targets = np.array([_SOUNDS[name] for name, _ in word])
    targets[:, :3] *= rng.uniform(0.95, 1.05) * rng.uniform(0.97, 1.03, (len(word), 3))
    lengths = np.array([int(ms) for _, ms in word]) * rng.uniform(0.85, 1.15) * RATE / 1000
    held = np.repeat(targets, lengths.astype(int), axis=0)
    # Formants glide over 60 ms, and levels over 15.
    track = np.hstack([_smooth(held[:, :3], 480), _smooth(held[:, 3:], 120)])
    time = np.linspace(0, 1, len(track))

    pitch = rng.uniform(105, 140) * (1.08 - 0.2 * time)
    pulses = np.diff(np.floor(np.cumsum(pitch) / RATE), prepend=0)
    glottis = lfilter([1], [1, -0.9], pulses - pulses.mean())

    # The filters vary slowly, so they are applied as gains on a short-time spectrum.
    stft = ShortTimeFFT(windows.hann(_FRAME, sym=False), _HOP, RATE)
    at = np.clip(np.round(stft.t(len(track)) * RATE).astype(int), 0, len(track) - 1)
    f1, f2, f3, voice, hiss, centre, width = track[at].T
    f = stft.f[:, None]
    tract = _resonance(f, f1, 90) * _resonance(f, f2, 120) * _resonance(f, f3, 180)
    tract = tract * _resonance(f, 3500, 250)
    spectrum = voice * _unit(stft.stft(glottis) * tract)
    noise = stft.stft(rng.standard_normal(len(track)))
    spectrum += hiss * _unit(noise * _resonance(f, centre, width))
    x = stft.istft(spectrum, k1=len(track)) * np.clip(
        np.minimum(time / 0.04, (1 - time) / 0.3), 0, 1
    )

    x = x / abs(x).max() + 0.002 * rng.standard_normal(len(x))
    steps: Array = np.round(x * rng.uniform(0.15, 0.5) / PCM_STEP)
    return (steps * PCM_STEP).astype(np.float32)


def _resonance(f: Array, centre: Floats | float, width: Floats | float) -> Array:
    """Return the response of a two-pole resonator at the frequencies f."""
    pole = np.exp(np.pi * (2j * centre - width) / RATE)
    delay = np.exp(-2j * np.pi * f / RATE)
    return np.asarray(1 / ((1 - pole * delay) * (1 - pole.conj() * delay)))


def _unit(spectrum: Array) -> Array:
    """Scale each frame to one energy, so that a sound's level is what its table says."""
    return np.asarray(spectrum / (np.linalg.norm(spectrum, axis=0) + 1e-12))


def _smooth(tracks: Floats, width: int) -> Floats:
    from scipy.ndimage import uniform_filter1d

    return np.asarray(uniform_filter1d(tracks, width, axis=0, mode="nearest"))
