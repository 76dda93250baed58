"""Each disturbance straight from its definition, with no part of starreach in it.

A stage is (perturbation, draw), where draw(y, x, rng) is a random point of what the stage makes of
y, for the clean sample x. Half of the draws take the ends of the ranges.
"""

import numpy as np

import starreach as sr

RATE = 8000
AUDIBLE = "gain", "mix", "hum", "eq", "echo", "reverb"


def between(rng, low, high, size=None):
    share = rng.random(size)
    return low + (np.round(share) if rng.random() < 0.5 else share) * (high - low)


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


def gain(eps):
    return sr.Gain(eps), lambda y, x, rng: y * 10 ** (between(rng, -eps, eps) / 20)


def stretches(recordings, steps):
    """Up to 8 parts of each recording, from its start to its end, as [stretch][recording]."""
    count = min(max((len(r) + steps - 1) // steps for r in recordings), 8)
    starts = [
        [round(k * max(len(r) - steps, 0) / max(count - 1, 1)) for r in recordings]
        for k in range(count)
    ]
    return [
        [np.tile(r[at:], steps)[:steps] for r, at in zip(recordings, each, strict=True)]
        for each in starts
    ]


def mix(eps, *recordings):
    def draw(y, x, rng):
        cases = stretches(recordings, len(x))
        for n in cases[rng.integers(len(cases))]:
            y = y + between(rng, 0, 10 ** (eps / 20)) * n * rms(x) / rms(n)
        return y

    return sr.Mix(eps, list(recordings)), draw


def hum(eps, *hertz):
    def draw(y, x, rng):
        for f in hertz:
            wave = np.sin(2 * np.pi * f * np.arange(len(x)) / RATE + rng.uniform(0, 2 * np.pi))
            y = y + between(rng, 0, 10 ** (eps / 20)) * np.sqrt(2) * rms(x) * wave
        return y

    return sr.Hum(eps, hertz), draw


def eq(eps, *edges):
    def draw(y, x, rng):
        bins = np.arange(len(y))
        band = sum(np.minimum(bins, len(y) - bins) * RATE >= edge * len(y) for edge in edges)
        gains = 10 ** (between(rng, -eps, eps, len(edges) + 1) / 20)
        return np.fft.ifft(np.fft.fft(y) * gains[band]).real

    return sr.Equaliser(eps, edges), draw


def echo(eps, *delays):
    def draw(y, x, rng):
        late = [np.r_[np.zeros(round(ms * RATE / 1000)), y][: len(y)] for ms in delays]
        return y + between(rng, -1, 1, len(delays)) * 10 ** (eps / 20) @ late

    return sr.Echo(eps, delays), draw


def reverb(eps, *responses):
    def draw(y, x, rng):
        h = responses[rng.integers(len(responses))]
        wet, clean = (np.convolve(each, h)[: len(x)] for each in (y, x))
        return y + between(rng, 0, 10 ** (eps / 20)) * wet * rms(x) / rms(clean)

    return sr.Reverb(eps, list(responses)), draw


def _each_feature(rng, eps, x, features):
    count = x[0].size
    moves = np.isin(np.arange(count), features or range(count))
    return (between(rng, -eps, eps, count) * moves).reshape(x.shape[1:])


def bias(eps, features=None):
    return sr.Bias(eps, features), lambda y, x, rng: y + _each_feature(rng, eps, x, features)


def scale(eps, features=None):
    return sr.Scale(eps, features), lambda y, x, rng: y * (1 + _each_feature(rng, eps, x, features))


def drift(eps, features=None):
    def draw(y, x, rng):
        slope = _each_feature(rng, eps, x, features)
        return y + np.multiply.outer(np.linspace(0, 1, len(x)), slope)

    return sr.Drift(eps, features), draw


def shifted(y, steps):
    pad = [(abs(steps), abs(steps))] + [(0, 0)] * (y.ndim - 1)
    return np.pad(y, pad, "edge" if y.ndim > 1 else "constant")[abs(steps) - steps :][: len(y)]


def shift(eps):
    return sr.Shift(eps), lambda y, x, rng: shifted(y, int(rng.integers(-eps, eps + 1)))


def dropped(y, lost):
    y = y.copy()
    for step in sorted(lost):
        y[step] = y[step - 1]
    return y


def drop(eps):
    def draw(y, x, rng):
        return dropped(y, rng.permutation(np.arange(1, len(y)))[: rng.integers(eps + 1)])

    return sr.Drop(eps), draw


def directions(eps, basis):
    def draw(y, x, rng):
        return y + np.tensordot(between(rng, -eps, eps, len(basis)), basis, 1)

    return sr.Directions(eps, basis), draw


def triangle(size, basis):
    """A star of offsets: two directions with weights of 0 or more, which sum to at most 1."""
    limits = [[-1, 0], [0, -1], [1, 1]], [0, 0, 1]
    star = sr.Star(np.zeros(basis.shape[1:]), np.moveaxis(basis[:2], 0, -1), *limits)

    def draw(y, x, rng):
        return y + size * np.tensordot(rng.dirichlet([0.3] * 3)[:2], basis[:2], 1)

    return sr.UserStar(star, relative=True, eps=size), draw


def linf(eps, clip=None):
    def draw(y, x, rng):
        low, high = clip or (-np.inf, np.inf)
        noisy = y + between(rng, -eps, eps, y.shape)
        return np.clip(noisy, np.minimum(low, y), np.maximum(high, y))

    return sr.Linf(eps, clip=clip), draw


def decibel(eps):
    def draw(y, x, rng):
        return y + between(rng, -1, 1, y.shape) * np.abs(x).max() * 10 ** (eps / 20)

    return sr.Decibel(eps), draw


def mfsi(eps):
    def draw(y, x, rng):
        y = y.copy()
        y[-1] += between(rng, -eps, eps, y.shape[1:]) * np.abs(x.mean(axis=0))
        return y

    return sr.MFSI(eps), draw


def chain(*stages):
    """A clip within ±1 saturates there after the last of the kinds that one can hear."""
    heard = [k for k, (part, _) in enumerate(stages) if part.name in AUDIBLE]
    perturbation = stages[0][0]
    for part, _ in stages[1:]:
        perturbation = perturbation.then(part)

    def draw(x, rng):
        y = x = np.asarray(x, float)
        for k, (_, stage) in enumerate(stages):
            y = stage(y, x, rng)
            y = y.clip(-1, 1) if [k] == heard[-1:] and np.abs(x).max() <= 1 else y
        return y

    return perturbation, draw
