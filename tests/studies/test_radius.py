import math

import numpy as np
import pytest

import starreach as sr
from tests.studies.models import Faulty, first_wins, pairs, save_onnx


@pytest.mark.parametrize("true", [1e-6, 0.013, 7.0])
def test_the_bracket_holds_the_true_radius(true):
    radii = sr.radius(first_wins(), pairs(true), sr.Linf)
    (row,) = radii.rows
    assert row.verdict == "tight"
    assert row.proved < true <= row.refuted <= 1.0101 * row.proved
    found = radii.counterexample(row)
    assert sr.Linf(row.refuted).box([2 * true, 0]).contains(found)
    assert first_wins()(found).argmax() == 1


def test_decibels_and_fractions():
    model = sr.Sequential(sr.GlobalAveragePool(), first_wins())
    rows = sr.radius(model, sr.Dataset([[[3.0, 2.0]] * 2], [0]), [sr.Decibel, sr.SFSI]).rows
    for row, true in zip(rows, [20 * math.log10(0.5 / 3), 2 / 3], strict=True):
        assert row.verdict == "tight"
        assert row.proved < true <= row.refuted


def test_one_pass_gives_only_the_proved_side():
    (row,) = sr.radius(first_wins(), pairs(0.3), sr.Linf, method="star", precision=1e-4).rows
    assert 0.3 / 1.0001 < row.proved < 0.3
    assert (row.refuted, row.verdict) == (math.inf, "unknown")


def test_searches_that_cannot_close_still_end():
    (row,) = sr.radius(sr.Dense(np.zeros((2, 2)), [1, 0]), pairs(1), sr.Linf(1)).rows
    assert (row.proved, row.refuted) == (4096, math.inf)
    assert "largest eps tried" in row.note
    rows = sr.radius(Faulty(KeyError("x"), trigger=7), pairs(3, -1, 1), sr.Linf(1)).rows
    assert [row.verdict for row in rows] == ["error", "misclassified", "tight"]


@pytest.mark.parametrize("guess", [sr.SNR(-40), sr.SNR(-1), sr.Decibel(-80)])
def test_a_silent_clip_is_proved_at_exactly_the_loudest_level(guess):
    (row,) = sr.radius(sr.Dense(np.eye(2), [1, 0]), sr.Dataset([[0.0, 0.0]], [0]), guess).rows
    assert (row.proved, row.refuted) == (0, math.inf)


def test_radii_are_stored_and_resumed(tmp_path):
    first = sr.radius(first_wins(), pairs(0.3, 2), sr.Linf, out=tmp_path)
    assert sr.radius(first_wins(), pairs(0.3, 2), sr.Linf, out=tmp_path).rows == first.rows
    opened = sr.load_report(tmp_path)
    assert opened.rows == first.rows
    assert first_wins()(opened.counterexample(opened.rows[1])).argmax() == 1
    assert opened.to_html().count("<img") == 3  # Both counterexamples, and the curve.
    with pytest.raises(sr.InputError, match="another command"):
        sr.verify(first_wins(), pairs(0.3, 2), sr.Linf(1), out=tmp_path)


def test_the_map_has_each_values_own_radius():
    weight = np.array([[1.0, 2.0], [4.0, 0.5], [8.0, 0.25]])
    model = sr.Sequential(sr.Flatten(), sr.Dense([weight.ravel(), np.zeros(6)]))
    radii = sr.radius_map(model, sr.Dataset(np.ones((1, 3, 2)), [0]))
    true = weight.sum() / weight
    assert (radii < true).all()
    assert (radii > true / 1.051).all()


def test_hum_that_reaches_0_db_is_searched_outside_the_proved_disc(tmp_path):
    """A hum a·sin + b·cos flips the class in a small triangle at a, b ≈ 0.24, which is −9.4 dB.

    That lies inside the square around the disc of −12 dB, which is proved first.
    """
    nodes = [("Gemm", "x m at", "d", {}), ("Relu", "d", "a", {})]
    nodes += [("ReduceMin", "a", "least", {"axes": [1]}), ("Gemm", "least w b", "y", {})]
    m = np.array([[0, -1, 0, 1], [-1, 0, 1, 0], [1, 1, -1, -1]]).T / 2
    weights = {"m": m, "at": [0.245, 0.245, -0.47], "w": [[0, 1]], "b": [0.003, 0]}
    model = save_onnx(tmp_path / "m.onnx", nodes, (1, 4), **weights)
    data = sr.Dataset([np.full(4, 0.5**0.5)], [0], sample_rate=4)
    hum = sr.Hum(0, hz=1)
    (row,) = sr.radius(model, data, hum, precision=3, timeout=20, full_scale=math.inf).rows
    assert -25 < row.proved < -9.4
