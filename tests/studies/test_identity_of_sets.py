"""An answer about one set must never stand for another."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

import starreach as sr
from tests.studies.models import save_onnx

#: Long enough for numpy to leave the middle out of an array's text.
STEPS = 1200
CLIP, UNITS = 0.5 * np.cos(np.arange(STEPS) * np.pi / 4), np.eye(STEPS)
DATA = sr.Dataset([CLIP], [0])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It takes a flat vector, and says class 0 while value 8, which is 0.5, is above 0.275."""
    weights = {"w": np.outer(UNITS[8], [1, 0]), "b": [0, 0.275]}
    path = tmp_path_factory.mktemp("model") / "m.onnx"
    return sr.load_model(save_onnx(path, [("Gemm", "x w b", "y", {})], (1, STEPS), **weights))


def verdict(model, kind, **options):
    return sr.verify(model, DATA, kind, **options).rows[0].verdict


def test_a_folder_is_refused_at_another_sample_rate(model, tmp_path):
    echo = sr.Echo(-3, [1])
    assert verdict(model, echo, sample_rate=8000) == "falsified"
    assert verdict(model, echo, sample_rate=16000, out=tmp_path) == "verified"
    with pytest.raises(sr.InputError, match=r"another sample rate \(16000, not 8000\)"):
        verdict(model, echo, sample_rate=8000, out=tmp_path)


@dataclass(frozen=True)
class Along(sr.Perturbation):
    name = "along"
    eps: float
    waves: Any

    def disturb(self, signal, sample):
        return signal + sr.Parameter("a", -self.eps, self.eps) * self.waves[0]


@dataclass(frozen=True)
class ScaledHum(sr.Hum):
    name = "scaled hum"
    factor: float = 1.0

    def disturb(self, signal, sample):
        return super().disturb(signal, sample) * self.factor


class Quiet(sr.Gain):
    def disturb(self, signal, sample):
        return super().disturb(signal, sample) * 0.1


@pytest.mark.parametrize(
    ("harmless", "harmful"),
    [
        (Along(1, [UNITS[9]]), Along(1, [UNITS[8]])),
        (Along(1, {0: UNITS[9]}), Along(1, {0: UNITS[8]})),
        (ScaledHum(-40), ScaledHum(-40, factor=0.1)),
        (sr.Gain(1), Quiet(1)),
        (sr.Gain(1).then(sr.Linf(0.01)), Quiet(1).then(sr.Linf(0.01))),
    ],
)
def test_kinds_of_your_own_keep_their_rows_apart(model, tmp_path, harmless, harmful):
    options = {"sample_rate": 8000, "out": tmp_path}
    assert verdict(model, harmless, **options) == "verified"
    assert verdict(model, harmful, **options) == "falsified"
    assert harmful.at(0).options == harmful.options


def test_a_flat_vector_is_shifted_dropped_and_drifted_along_its_axis():
    model, data = sr.Dense(np.eye(4)[[3, 0]]), sr.Dataset([[1.0, 0.5, 0.0, 2.0]], [0])
    kinds = [sr.Shift(1), sr.Drop(1), sr.Drift(1.5), sr.Bias(0.1).then(sr.Shift(1)), sr.Bias(0.6)]
    rows = sr.verify(model, data, kinds, layout="bf").rows
    assert [row.verdict for row in rows] == ["falsified"] * 5
    # With a rate it is a clip, and a bias moves all its values together.
    (row,) = sr.verify(model, data, sr.Bias(0.6), layout="bf", sample_rate=8000).rows
    assert row.verdict == "verified"


@pytest.mark.parametrize(("sign", "level", "gap"), [(1, 0.5, 0.0), (-1, -1.5, 2.0)])
def test_channels_with_a_sample_rate_are_shifted_as_audio_and_as_a_series(sign, level, gap):
    """Only one way to fill the last step breaks each claim about the last two steps."""
    x = np.array([[1.0, 0], [1, 0], [0.9, 0], [2, 0]])
    weight = np.zeros((1, 8))
    weight[0, [4, 6]] = (0, 1) if sign > 0 else (-0.375, -0.4)
    prop = sr.Property(np.ones((1, 1)), np.array([-level]), np.zeros(1, int))
    model, data = sr.Sequential(sr.Flatten(), sr.Dense(weight)), sr.Dataset([x], sample_rate=50)
    report = sr.verify(model, data, sr.Shift(1), prop=prop)
    assert report.rows[0].verdict == "falsified"
    assert report.counterexample(report.rows[0]).reshape(4, 2)[3, 0] == gap


def test_a_star_can_follow_in_a_chain(model):
    star = sr.Star(CLIP, 0.2 * UNITS[:, 8:9])
    assert verdict(model, star) == "verified"
    assert verdict(model, sr.Gain(1).then(sr.UserStar(star))) == "falsified"


class Bare(sr.Perturbation):
    name, eps = "bare", 1.0


@dataclass(frozen=True)
class Backwards(sr.Perturbation):
    name = "backwards"
    eps: float

    def disturb(self, signal, sample):
        return signal.noisy(-self.eps, self.eps).noisy(self.eps, -self.eps)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (Bare, "Bare must be a dataclass"),
        (lambda: Backwards(1), "low ≤ high"),
        (lambda: sr.Mix(-20, CLIP + 1j), "real numbers"),
    ],
)
def test_a_set_that_means_nothing_is_refused(model, kind, message):
    with pytest.raises(sr.InputError, match=message):
        verdict(model, kind())
