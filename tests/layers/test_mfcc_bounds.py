"""The front end before a user's model, and the engines' bounds through it."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import starreach as sr

SMALL = {"sample_rate": 8000, "frame_length": 32, "frame_step": 12, "filters": 4}
FRONT_ENDS = {
    "dac": sr.MFCC(**SMALL, floor=1e-5),
    "python_speech_features": sr.MFCC(
        **SMALL, preset="python_speech_features", fft_size=48, coefficients=4
    ),
    "librosa": sr.MFCC(
        **SMALL, preset="librosa", fft_size=40, coefficients=4, dynamic_range=20, padding="reflect"
    ),
    "tensorflow": sr.MFCC(**SMALL, preset="tensorflow", coefficients=4),
    "librosa_max": sr.MFCC(**SMALL, preset="librosa_max", fft_size=40, dynamic_range=20),
    "kaldi": sr.MFCC(**SMALL, preset="kaldi", padding="symmetric"),
}
T = np.arange(90)
VOICE = 0.4 * np.sin(0.4 * T) + 0.1 * np.random.default_rng(0).normal(size=T.size)
CLIPS = {"voice": VOICE, "gap": VOICE * (T < 30), "silence": 0 * VOICE, "clipped": np.sign(VOICE)}
WEIGHT = np.random.default_rng(1).normal(size=(4, 3)).astype(np.float32) / 10


def feature_model(path, axes, features=4, rate=None):
    """The mean over time of tanh(features @ WEIGHT), with its input's axes in the given order."""
    sizes = {"b": 1, "t": "time", "f": features}
    graph = helper.make_graph(
        [
            helper.make_node("Transpose", ["x"], ["btf"], perm=[axes.index(a) for a in "btf"]),
            helper.make_node("MatMul", ["btf", "w"], ["z"]),
            helper.make_node("Tanh", ["z"], ["h"]),
            helper.make_node("ReduceMean", ["h"], ["y"], axes=[1], keepdims=0),
        ],
        "features",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [sizes[a] for a in axes])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 3])],
        [numpy_helper.from_array(np.resize(WEIGHT, (features, 3)), "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {"sample_rate": str(rate)} if rate else {})
    onnx.save(model, path)
    return sr.load_model(path)


@pytest.mark.parametrize("axes", ["btf", "tbf", "bft"])
def test_it_goes_before_a_model_in_any_layout(tmp_path, axes):
    front_end = FRONT_ENDS["dac"]
    model = front_end.before(feature_model(tmp_path / "m.onnx", axes))
    expected = np.tanh(front_end(VOICE) @ WEIGHT).mean(axis=0, keepdims=True)
    np.testing.assert_allclose(model.evaluate(VOICE), expected, atol=1e-12)
    np.testing.assert_allclose(model.replay(VOICE[None]), expected, atol=1e-6)
    assert model.sample_rate == 8000


def test_a_model_for_other_features_or_another_rate_is_named(tmp_path):
    front_end, path = FRONT_ENDS["dac"], tmp_path / "m.onnx"
    with pytest.raises(sr.InputError, match=r"13 features, but .* 4"):
        front_end.before(feature_model(path, "btf", features=13)).evaluate(VOICE)
    with pytest.raises(sr.InputError, match="model states 16000 Hz"):
        front_end.before(feature_model(path, "btf", rate=16000))


def extremes(model, x, radius):
    """Outputs at random corners, and at the corners to which each output's gradient points."""
    graph, steps = model.graph(x.shape), 1e-3 * radius * np.eye(len(x))
    slopes = (graph.evaluate(x + steps) - graph.evaluate(x - steps)).reshape(len(x), -1).T
    signs = np.sign([*slopes, *np.random.default_rng(2).normal(size=(100, len(x)))])
    return graph.evaluate(x + radius * np.vstack([signs, -signs, 0 * x]))


@pytest.mark.parametrize("method", ["interval", "star", "deeppoly"])
@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("preset", FRONT_ENDS)
def test_bounds_enclose_sampled_and_attacked_outputs(tmp_path, preset, clip, method):
    front_end, x = FRONT_ENDS[preset], CLIPS[clip]
    for model in (front_end, front_end.before(feature_model(tmp_path / "m.onnx", "tbf"))):
        for radius in (1e-4, 0.05):
            star = sr.Star.from_bounds(x - radius, x + radius)
            low, high = sr.reach(model, star, method).bounds()
            outputs = extremes(model, x, radius * (1 - 1e-9))
            assert np.isfinite([low, high]).all()
            assert ((low <= outputs) & (outputs <= high)).all()


@pytest.mark.parametrize(("normalise", "magnitude"), [("max", True), ("peak", False)])
def test_bounds_follow_the_level_that_a_clip_is_normalised_by(normalise, magnitude):
    front_end = sr.MFCC(**SMALL, preset="tf.signal", normalise=normalise, magnitude=magnitude)
    np.testing.assert_allclose(front_end(VOICE / 50), front_end(VOICE), atol=1e-12)
    for radius in (1e-4, 0.05):
        low, high = sr.reach(
            front_end, sr.Star.from_bounds(VOICE - radius, VOICE + radius)
        ).bounds()
        outputs = extremes(front_end, VOICE, radius * (1 - 1e-9))
        assert np.isfinite([low, high]).all()
        assert ((low <= outputs) & (outputs <= high)).all()


@pytest.mark.parametrize("method", ["star", "deeppoly"])
@pytest.mark.parametrize("preset", ["dac", "python_speech_features"])
def test_overlapping_frames_share_their_noise(tmp_path, preset, method):
    """Quiet noise acts linearly, so the bound must be what one noise on all the frames reaches."""
    model = FRONT_ENDS[preset].before(feature_model(tmp_path / "m.onnx", "btf"))
    low, high = sr.reach(model, sr.Star.from_bounds(VOICE - 1e-6, VOICE + 1e-6), method).bounds()
    assert (high - low <= 1.01 * np.ptp(extremes(model, VOICE, 1e-6), axis=0)).all()


@pytest.mark.parametrize("method", ["interval", "deeppoly"])
def test_the_bundled_model_on_silence_clipping_and_a_short_clip(method):
    model = sr.load_model(sr.case_studies.model_path("fsdd_defended"))
    clips = [np.zeros(700), np.sign(np.sin(0.2 * np.arange(700)))]
    labels = [model.evaluate(x[None]).argmax() for x in clips]
    data = sr.Dataset(clips, labels, sample_rate=8000)
    rows = sr.verify(model, data, sr.Decibel(-140), method=method).to_frame()
    assert rows.verdict.tolist() == ["verified", "verified"]
    with pytest.raises(sr.InputError, match=r"too short.* 256 .* 255"):
        model.evaluate(np.zeros((1, 255)))
