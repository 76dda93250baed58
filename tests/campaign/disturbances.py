"""Sets of inputs for both campaigns, with their points computed from the definitions alone.

A stage gives starreach's perturbation, a number of parameters k, and `move(y, θ)`: what the stage
makes of y for θ in [−1, 1]ᵏ. Its level comes from the clean sample x.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy.optimize import least_squares

import starreach as sr

RATE = 1000


def _decibels(ratio):
    return float(20 * np.log10(ratio))


def _rms(x):
    return np.sqrt(np.mean(x**2))


def _box(perturbation, radius):
    return perturbation, radius.size, lambda y, t: y + radius * t.reshape(radius.shape)


def linf(dice, x, size):
    return _box(sr.Linf(size), np.full(x.shape, size))


def decibel(dice, x, size):
    return _box(sr.Decibel(_decibels(size)), np.full(x.shape, size * np.abs(x).max()))


def _ball(perturbation, order, radius, x):
    """The cube is drawn into the ball. Cubing first puts a 1-ball's points near its vertices."""

    def move(y, t):
        peak, t = np.abs(t).max(), t ** (3 if order == 1 else 1)
        return y + radius * peak * (t / max(np.linalg.norm(t, order), 1e-300)).reshape(x.shape)

    return perturbation, x.size, move


def l2(dice, x, size):
    return _ball(sr.L2(2 * size), 2, 2 * size, x)


def l1(dice, x, size):
    return _ball(sr.L1(3 * size), 1, 3 * size, x)


def snr(dice, x, size):
    return _ball(sr.SNR(_decibels(size)), 2, size * np.sqrt(x.size) * _rms(x), x)


def fmas(dice, x, size):
    step, feature = (dice.count(-n, n - 1) for n in x.shape)
    every = slice(None)
    perturbation, moving = dice.pick(
        [
            (sr.SFSI(size, feature=feature, step=step), (step, feature)),
            (sr.SFAI(size, feature=feature), (every, feature)),
            (sr.MFSI(size, step=step), (step, every)),
            (sr.MFAI(size), (every, every)),
        ]
    )
    mask = np.zeros(x.shape)
    mask[moving] = 1
    return _box(perturbation, mask * size * np.abs(x.mean(axis=0)))


def gain(dice, x, size):
    eps = _decibels(1 + size)
    return sr.Gain(eps), 1, lambda y, t: y * 10 ** (eps * t[0] / 20)


def mix(dice, x, size):
    recordings = [dice.normal(dice.count(3, 2 * len(x))) for _ in range(dice.count(1, 2))]
    both_ends = max(map(len, recordings)) > len(x)  # Two stretches then cover the longest.

    def move(y, t):
        for r, share in zip(recordings, t, strict=False):
            n = r[-len(x) :] if both_ends and t[-1] > 0 else r[: len(x)]
            n = n[np.arange(len(x)) % len(n)]
            y = y + size * (share + 1) / 2 * n * _rms(x) / _rms(n)
        return y

    return sr.Mix(_decibels(size), recordings), len(recordings) + both_ends, move


def hum(dice, x, size):
    hertz = [dice.between(20, 490) for _ in range(dice.count(1, 2))]

    def move(y, t):
        for f, (u, v) in zip(hertz, t.reshape(-1, 2), strict=True):
            wave = np.sin(2 * np.pi * f * np.arange(len(x)) / RATE + np.arctan2(v, u))
            y = y + size * min(np.hypot(u, v), 1) * np.sqrt(2) * _rms(x) * wave
        return y

    return sr.Hum(_decibels(size), hz=hertz), 2 * len(hertz), move


def equaliser(dice, x, size):
    edges, eps = dice.pick([[250], [125, 375], [90, 260]]), _decibels(1 + size)
    bins = np.minimum(np.arange(len(x)), len(x) - np.arange(len(x)))
    band = sum(bins * RATE >= edge * len(x) for edge in edges)

    def move(y, t):
        return np.fft.ifft(np.fft.fft(y) * 10 ** (eps * t[band] / 20)).real

    return sr.Equaliser(eps, edges), len(edges) + 1, move


def echo(dice, x, size):
    lags = dice.rng.permutation(np.arange(1, 7))[: dice.count(1, 2)]
    delays = [(lag + dice.between(-0.4, 0.4)) * 1000 / RATE for lag in lags]

    def move(y, t):
        return y + size * t @ [np.concatenate([np.zeros(lag), y])[: len(y)] for lag in lags]

    return sr.Echo(_decibels(size), delays), len(lags), move


def reverb(dice, x, size):
    taps = dice.rng.normal(size=dice.pick([2, 7, 2 * len(x)]))

    def move(y, t):
        wet, clean = (np.convolve(each, taps)[: len(x)] for each in (y, x))
        return y + size * (t[0] + 1) / 2 * wet * _rms(x) / (_rms(clean) or 1)

    return sr.Reverb(_decibels(size), taps), 1, move


def _by_feature(kind, change):
    def stage(dice, x, size):
        features = dice.pick([None, None, [dice.count(0, x.shape[1] - 1)]])
        mask = np.ones(x.shape[1]) if features is None else np.eye(x.shape[1])[features[0]]
        return getattr(sr, kind)(size, features), len(mask), lambda y, t: change(y, size * t * mask)

    return stage


bias = _by_feature("Bias", lambda y, b: y + b)
scale = _by_feature("Scale", lambda y, s: y * (1 + s))
drift = _by_feature("Drift", lambda y, d: y + np.outer(np.arange(len(y)) / max(len(y) - 1, 1), d))


def shift(dice, x, size):
    eps = dice.count(1, 2)

    def move(y, t):
        source = np.arange(len(y)) - int(np.round(t[0] * eps))
        inside = np.clip(source, 0, len(y) - 1)
        return y[inside] if y.ndim > 1 else y[inside] * (source == inside)

    return sr.Shift(eps), 1, move


def drop(dice, x, size):
    eps = dice.count(1, 2)

    def move(y, t):
        y = y.copy()
        for step in np.sort([k for k in np.argsort(-t)[:eps] if k and t[k] > 0]).tolist():
            y[step] = y[step - 1]
        return y

    return sr.Drop(eps), len(x), move


def directions(dice, x, size):
    basis = dice.normal(dice.count(1, 3), *x.shape)
    return sr.Directions(size, basis), len(basis), lambda y, t: y + np.tensordot(size * t, basis, 1)


def star(dice, x, size):
    """Offsets V·α with |α| ≤ 1 and normal·α ≤ 1/2. A point past that limit is drawn back."""
    basis, normal = dice.normal(*x.shape, 3), dice.normal(3)
    limits = np.vstack([np.eye(3), -np.eye(3), normal]), np.r_[np.ones(6), 0.5]
    perturbation = sr.UserStar(sr.Star(np.zeros(x.shape), basis, *limits), relative=True, eps=size)
    return perturbation, 3, lambda y, t: y + size * basis @ t / max(2.000001 * normal @ t, 1)


_BOTH = {linf: 6, shift: 0.5, directions: 1, star: 0.7, l2: 1.5, l1: 1.5, snr: 1}
SERIES = _BOTH | {fmas: 2, bias: 1, scale: 1, drift: 1, drop: 0.5}
AUDIO = _BOTH | {linf: 1, decibel: 1, gain: 2, mix: 2, hum: 2, equaliser: 2, echo: 2}
AUDIO |= {reverb: 2}
CHAINS = 0.2
#: The signal saturates after the last of these kinds.
AUDIBLE = "gain", "mix", "hum", "eq", "echo", "reverb"


@dataclass(frozen=True)
class Disturbed:
    """A perturbation, and the points of what it makes of the sample x."""

    x: np.ndarray
    perturbation: object
    stages: list
    full_scale: float

    @classmethod
    def draw(cls, dice, x, size):
        """`size` is about how far a value of 1 may move."""
        kinds, count = AUDIO if x.ndim == 1 else SERIES, 1
        while count < 3 and dice.chance(CHAINS):
            count += 1
        stages = [dice.weighted(kinds)(dice, x, size) for _ in range(count)]
        # Full scale is out of reach, or at the clip's peak, or a little above it.
        headroom = [np.inf, 0.0, 0.3 * size][int(1e4 * np.abs(x).sum() % 3)]
        level = float(np.abs(x).max() or 1.0) * (1 + headroom)
        chain = reduce(lambda a, b: a.then(b), [stage[0] for stage in stages])
        return cls(x, chain.bound([x], RATE, level), stages, level)

    @property
    def variables(self):
        return sum(k for _, k, _ in self.stages)

    def at(self, theta):
        y, audible = self.x, [stage for stage in self.stages if stage[0].name in AUDIBLE]
        for stage in self.stages:
            _, k, move = stage
            y, theta = move(y, theta[:k]), theta[k:]
            if audible and stage is audible[-1]:
                y = y.clip(-self.full_scale, self.full_scale)
        return y

    def may_hold(self, point):
        """Whether one stage gives this point, but for its rounding. A chain is not judged."""
        (perturbation, k, _), *later = self.stages
        if later:
            return True
        if (order := {"l1": 1, "l2": 2, "snr": 2}.get(perturbation.name)) is not None:
            radius = np.linalg.norm((self.at(np.ones(k)) - self.x).ravel(), order)
            return np.linalg.norm((point - self.x).ravel(), order) <= radius * (1 + 1e-9)
        if perturbation.name == "shift":
            trials = np.linspace(-1, 1, 5)[:, None]
        elif perturbation.name == "drop":
            trials = [np.r_[0, (point[1:] == point[:-1]).reshape(k - 1, -1).all(axis=1)]]
        else:
            # A fit can stall where a star's points are drawn back, so it gets several starts.
            slopes = [(self.at(1e-3 * axis) - self.x).ravel() * 1e3 for axis in np.eye(k)]
            linear = np.linalg.lstsq(np.transpose(slopes), (point - self.x).ravel())[0]
            others = np.random.default_rng(0).uniform(-1, 1, (10, k))
            starts = [np.full(k, 0.01), linear.clip(-1, 1), *others]
            trials = (
                least_squares(
                    lambda theta: (self.at(theta) - point).ravel(), at, bounds=(-1, 1), gtol=1e-14
                ).x
                for at in starts
            )
        slack = 1e-6 * (1 + np.abs(self.x).max()) + 0.02 * np.abs(point - self.x).max()
        return any(np.abs(self.at(theta) - point).max() <= slack for theta in trials)
