"""`mix` is tried along the whole of its recordings."""

import numpy as np
import onnxruntime
import pytest
import soundfile

import starreach as sr
from starreach.perturbations import audio
from starreach.perturbations.conversion import input_set
from tests.perturbations import definitions as d

RNG = np.random.default_rng(0)
CLIP, FAN = RNG.uniform(-0.1, 0.1, 10), RNG.normal(size=200)


def added(kind, rate=10):
    """What each recording adds in each case, at 0 dB."""
    return [input_set(member).basis for member in kind.signals(sr.Sample(CLIP, rate))]


def scaled(*parts):
    return [part / d.rms(part) * d.rms(CLIP) for part in parts]


@pytest.mark.parametrize(
    ("length", "offsets", "starts"),
    [
        (7, None, [0]),
        (10, None, [0]),
        (11, None, [0, 1]),
        (30, None, [0, 10, 20]),
        (150, None, range(0, 141, 20)),
        (150, "all", range(0, 141, 10)),
        (150, 0, [0]),
        (150, [14.5, 2, 2], [20, 145]),
    ],
)
def test_the_stretches_are_where_the_definition_puts_them(length, offsets, starts):
    kind, sample = sr.Mix(-20, FAN[:length], offsets), sr.Sample(CLIP, 10)
    expected = [scaled(np.tile(FAN[:length], 3)[at : at + 10]) for at in starts]
    assert np.allclose(added(kind), expected)
    assert kind.combinations(sample) == len(starts)
    assert f"at {len(starts)} stretch" in sr.Gain(1).then(kind).coverage(sample)


def test_recordings_move_together_and_silence_is_left_out():
    gap = np.r_[FAN[:10], np.zeros(10), FAN[10:20]]
    assert np.allclose(added(sr.Mix(-20, gap)), [scaled(FAN[:10]), scaled(FAN[10:20])])
    first, middle, last = added(sr.Mix(-20, [gap, FAN[50:70]]))
    assert np.allclose(first, scaled(FAN[:10], FAN[50:60]))
    assert np.allclose(middle, scaled(FAN[55:65]))
    assert np.allclose(last, scaled(FAN[10:20], FAN[60:70]))


@pytest.mark.parametrize(
    ("offsets", "rate", "message"),
    [
        (-1, 10, "seconds from 0"),
        ("some", 10, "seconds from 0"),
        ([], 10, "seconds from 0"),
        (20, 10, "past the end of the noise, which lasts 20 s"),
        (1, None, "need the sample rate"),
    ],
)
def test_bad_offsets_are_refused(offsets, rate, message):
    with pytest.raises(sr.InputError, match=message):
        added(sr.Mix(-20, FAN, offsets), rate)


def test_a_file_is_mixed_down_and_resampled_once(tmp_path, monkeypatch):
    tone = np.sin(2 * np.pi * 440 * np.arange(16000) / 16000) / 4
    soundfile.write(tmp_path / "tone.wav", np.c_[2 * tone, 0 * tone], 16000)
    calls, resampled = [], audio.Audio.resampled
    monkeypatch.setattr(audio.Audio, "resampled", lambda *a: calls.append(a) or resampled(*a))
    kind = sr.Mix(-20, tmp_path / "tone.wav", [0.5]).bound([CLIP], 8000)
    for eps in (-20, -10):
        assert np.allclose(added(kind.at(eps), 8000), [scaled(tone[8000:8020:2])], atol=1e-4)
    assert len(calls) == 1


def test_a_cut_file_is_refused(tmp_path):
    soundfile.write(path := tmp_path / "fan.wav", FAN / 9, 8000)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(sr.InputError, match="only a part of it"):
        sr.Mix(-20, path)


def test_a_fan_that_starts_to_rumble_after_a_second_is_heard():
    path, data = sr.case_studies.model_path("fsdd_defended"), sr.case_studies.synthetic_digits(1)
    time, session = np.arange(16000) / 8000, onnxruntime.InferenceSession(path)
    fan = np.where(
        time < 1, np.sin(2 * np.pi * 50 * time), np.random.default_rng(0).normal(size=16000)
    )
    name, later = session.get_inputs()[0].name, fan[8000:]

    def answer(x, level):
        noise = level * later[: len(x)] * d.rms(x) / d.rms(later[: len(x)])
        return session.run(None, {name: np.float32([x + noise])})[0].argmax()

    pairs = enumerate(zip(data.sequences, data.labels, strict=True))
    first = next(i for i, (x, y) in pairs if answer(x, 0) == y != answer(x, 10**-0.5))
    start, whole = (
        sr.verify(path, data, sr.Mix(-10, fan, at), samples=[first]) for at in (0, None)
    )
    assert (start.rows[0].verdict, whole.rows[0].verdict) == ("verified", "falsified")
    assert "noise from" in whole.rows[0].parameters
    found = {name: whole.counterexample(whole.rows[0])}
    assert session.run(None, found)[0].argmax() != whole.rows[0].label
