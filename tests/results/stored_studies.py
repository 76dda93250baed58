"""The studies whose folders version 0.2.0 wrote into `written_by_0_2_0`.

Each takes a folder and any further options. They use only what both that version and this one
offer. Never regenerate the folders: users have folders like them.
"""

from pathlib import Path

import numpy as np

import starreach as sr

OLD = Path(__file__).parent / "written_by_0_2_0"
RATE = 8000
#: Class 0 while the mean absolute value is under 0.6. The second clip passes full scale at 6 dB.
LOUDNESS = OLD / "loudness.onnx"
WAVE = np.array([1, -1, 1, -1, 0.5, -0.5, 0.5, -0.5] * 2)
CLIPS = sr.Dataset([0.125 * WAVE, 0.75 * WAVE], [0, 0], sample_rate=RATE)
PAIRS = sr.Dataset([[3.0, 1.0], [2.0, 1.5]], [0, 0])


class Doubled(sr.Model):
    def build(self, x):
        return 2 * x


def gain(out, **options):
    return sr.verify(LOUDNESS, CLIPS, [sr.Gain(0.25), sr.Gain(6)], out=out, **options)


def hum_and_noise(out, **options):
    sets = [sr.Hum(-10, hz=1000), sr.Echo(-20, [0.25]), sr.Equaliser(1, [2000]), sr.Decibel(-40)]
    return sr.verify(LOUDNESS, CLIPS, sets, out=out, **options)


def mix(out, offsets=None, **options):
    sets = sr.Mix(-6, OLD / "fan.wav", **({} if offsets is None else {"offsets": offsets}))
    return sr.verify(LOUDNESS, CLIPS, sets, out=out, **options)


def chain(out, offsets=None, **options):
    noise = sr.Mix(-20, OLD / "fan.wav", **({} if offsets is None else {"offsets": offsets}))
    sets = sr.Gain(3).then(noise).then(sr.Decibel(-40))
    return sr.verify(LOUDNESS, CLIPS, sets, out=out, **options)


def gain_radii(out, **options):
    return sr.radius(LOUDNESS, CLIPS, sr.Gain(1), out=out, **({"precision": 0.25} | options))


def radii(out, **options):
    options = {"precision": 0.5} | options
    return sr.radius(sr.Dense([[1.0, 0], [0, 1.3]]), PAIRS, sr.Linf, out=out, **options)


def front_end(out, **options):
    network = sr.Sequential(sr.GlobalAveragePool(), sr.Dense(np.eye(2, 4)))
    model = sr.MFCC(sample_rate=RATE, coefficients=4).before(network)
    clips = sr.Dataset([(np.arange(600) * 7919 % 101 - 50) / 64], [0], sample_rate=RATE)
    return sr.verify(model, clips, sr.Decibel(-90), out=out, method="interval", **options)


def stream(out, **options):
    model = sr.Stream(sr.load_model(LOUDNESS), 16)
    data = sr.Dataset([np.r_[0.125 * WAVE, 0.75 * WAVE]], sample_rate=RATE)
    options = {"every_step": True, "sample_rate": RATE} | options
    return sr.verify(model, data, sr.Linf(0.125), out=out, **options)


def threshold(out, **options):
    data = sr.Dataset(PAIRS.sequences, [1, 1])
    model, options = sr.Dense([[1.0, -1.0]]), {"threshold": 0.25, "classes": "0,1"} | options
    return sr.verify(model, data, sr.Linf(0.5), out=out, **options)


def tolerance(out, **options):
    data = sr.Dataset(PAIRS.sequences, targets=[2.0, 0.5])
    return sr.verify(
        sr.Dense([[1.0, -1.0]]), data, sr.MFAI(0.1), out=out, tolerance=0.38, layout="bt", **options
    )


def own_layer(out, **options):
    return sr.verify(Doubled(), PAIRS, sr.Linf(0.5), out=out, layout="bf", **options)


AUDIO = [gain, hum_and_noise, mix, chain, gain_radii]
OTHERS = [radii, front_end, stream, threshold, tolerance, own_layer]
