"""The set of an excerpt is the whole sample's set, cut to that excerpt."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import starreach as sr
from starreach.base import spool
from starreach.perturbations.conversion import input_set
from starreach.perturbations.whole import WholeSample

RNG = np.random.default_rng(0)
CLIP = (RNG.normal(size=700) * np.linspace(0.01, 0.3, 700)).clip(-1, 1)
SERIES = RNG.normal(size=(700, 2)) + np.linspace(0, 3, 700)[:, None]
FAN, ROOM = RNG.normal(size=450), RNG.normal(size=40) * 0.9 ** np.arange(40)
AUDIO = [
    *(sr.Gain(9), sr.Mix(-6, [FAN, np.r_[FAN, FAN[::-1]]]), sr.Hum(-10, 77), sr.Echo(-6, [1, 3.3])),
    *(sr.Reverb(-3, [ROOM, FAN]), sr.Equaliser(3, [900]), sr.Decibel(-30), sr.SNR(-30)),
    *(sr.Shift(3), sr.Gain(9).then(sr.Echo(-6, 2)).then(sr.Reverb(-6, ROOM)).then(sr.Shift(2))),
]
SENSORS = [sr.Drift(1), sr.Scale(0.1), sr.MFAI(0.1), sr.SFSI(0.5, step=310), sr.Shift(4), sr.L1(1)]


@pytest.mark.parametrize(("x", "kind"), [(CLIP, k) for k in AUDIO] + [(SERIES, k) for k in SENSORS])
@pytest.mark.parametrize(("start", "stop"), [(0, 50), (300, 420), (640, 700)])
def test_an_excerpt_has_the_whole_samples_set(monkeypatch, x, kind, start, stop):
    rate = 8000 if x.ndim == 1 else None
    kind = kind.bound([x], rate)
    expected = list(kind.signals(sr.Sample(x, rate)))
    monkeypatch.setattr(spool, "BLOCK", 128)
    whole = WholeSample(x)
    next(kind.signals(kind.excerpt(whole, rate, 0, 1)))
    # A worker has the measurements, but not the recording.
    sample = pickle.loads(pickle.dumps(kind.excerpt(whole, rate, start, stop)))
    assert (len(sample.x) == len(x)) == (kind.name == "eq") or kind.name == "reverb"
    for part, member in zip(kind.signals(sample), expected, strict=True):
        ours, theirs = input_set(part), input_set(member)
        np.testing.assert_allclose(part.box().lower, member.box().lower[start:stop], atol=1e-6)
        np.testing.assert_allclose(part.box().upper, member.box().upper[start:stop], atol=1e-6)
        theta = RNG.uniform(theirs.parameters.lower, theirs.parameters.upper)
        point, wanted = (s.point(theta, s.offset.centre, float) for s in (ours, theirs))
        np.testing.assert_allclose(point, wanted[start:stop], atol=1e-12)


def test_a_users_subclass_gets_the_whole_sample():
    @dataclass(frozen=True)
    class Fade(sr.Gain):
        def disturb(self, signal, sample):
            return signal * np.linspace(1, 0, len(sample.x))

    (member,) = Fade(1).signals(Fade(1).excerpt(WholeSample(np.ones(11)), None, 5, 7))
    np.testing.assert_allclose(member.box().upper, [0.5, 0.4])


def test_a_response_that_starts_after_the_clip_is_refused():
    with pytest.raises(sr.InputError, match="adds nothing before the clip ends"):
        sr.Reverb(-10, np.r_[np.zeros(700), 1.0]).box(CLIP)
    assert not sr.Reverb(-10, ROOM).box(np.zeros(9)).upper.any()
