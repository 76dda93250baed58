"""Recordings are brought to the model's format, and the claim says how."""

import numpy as np
import onnx
import pytest
import soundfile

import starreach as sr
from tests.importers.oracles import model, node


def tone(path, rate, seconds=0.1, channels=1):
    wave = 0.5 * np.sin(2 * np.pi * 1000 * np.arange(round(rate * seconds)) / rate)
    soundfile.write(path, np.tile(wave[:, None], channels), rate)
    return path


def detector(path, shape):
    """Class 1 is a 1 kHz tone at 8 kHz, in the last 800 values of the input."""
    weight = np.zeros((np.prod(shape), 2))
    weight[-800:, 1] = np.sin(2 * np.pi * np.arange(800) / 8) / 400
    nodes = [node("Flatten", "x", "f"), node("Gemm", "f w b")]
    onnx.save(model(nodes, shape, {"w": weight, "b": [0.25, 0]}), path)
    return path


@pytest.mark.parametrize(
    ("shape", "clip", "done"),
    [
        ([1, 800], (8000,), []),
        ([1, 800], (44100,), ["resampled"]),
        ([1, 800], (8000, 0.1, 2), ["mixed down"]),
        ([1, 800], (8000, 0.09), ["padded"]),
        ([1, 800], (48000, 0.09, 2), ["resampled", "mixed down", "padded"]),
        ([1, 2, 800], (16000, 0.09, 2), ["resampled", "padded"]),
    ],
)
def test_a_clip_in_another_format_is_heard_as_deployed(tmp_path, shape, clip, done):
    given = detector(tmp_path / "m.onnx", shape), tone(tmp_path / "a.wav", *clip), sr.Linf(1e-3)
    layout = "bft" if len(shape) == 3 else None
    report = sr.verify(*given, never=1, sample_rate=8000, layout=layout)
    assert report.rows[0].verdict == "misclassified"
    said = " ".join(report.claim.sentences())
    assert [word for word in ("resampled", "mixed down", "padded") if word in said] == done


@pytest.mark.parametrize(("lengths", "padded"), [((200, 256), True), ((256, 280), False)])
def test_behind_a_front_end_only_clips_that_lack_a_frame_are_padded(tmp_path, lengths, padded):
    nodes = [node("Flatten", "x", "f"), node("MatMul", "f w")]
    onnx.save(model(nodes, [1, 7, 3], {"w": np.eye(21, 2)}), path := tmp_path / "m.onnx")
    front = sr.MFCC(sample_rate=8000, frame_length=64, frame_step=32, filters=6, coefficients=3)
    clips = sr.Dataset([np.sin(np.arange(n)) / 2 for n in lengths], sample_rate=8000)
    report = sr.verify(front.before(sr.load_model(path)), clips, sr.Gain(0.1), tolerance=100)
    assert [row.verdict for row in report.rows] == ["verified"] * 2
    assert ["to 256 samples" in line for line in report.claim.conversions] == [True] * padded


def test_a_rate_that_is_given_as_an_input_is_the_models(tmp_path):
    nodes = [node("Div", "x sr", "d"), node("MatMul", "d w")]
    proto = model(nodes, [1, 800], {"w": np.eye(800, 2)}, inputs={"sr": []})
    given = sr.load_model(proto, inputs={"sr": 8000}), tone(tmp_path / "a.wav", 16000), sr.Gain(1)
    assert sr.verify(*given, tolerance=1).claim.sample_rate == 8000
    with pytest.raises(sr.InputError, match="8000 Hz, not 16000 Hz"):
        sr.verify(*given, tolerance=1, sample_rate=16000)
