"""The presets of TensorFlow 2.22 and torchaudio 2.11, against outputs that they gave."""

import json
from pathlib import Path

import numpy as np
import pytest

from starreach import MFCC, load_dataset, load_model
from starreach.base.errors import InputError

RECORDS = [dict(np.load(path)) for path in sorted(Path(__file__).parent.glob("front_ends/*.npz"))]
CASES = [(r["clip"], name, y) for r in RECORDS for name, y in r.items() if name != "clip"]

ARM = {"preset": "tensorflow", "frame_length": 640}
MLPERF = {"preset": "tf.signal", "frame_length": 480, "frame_step": 320, "normalise": "max"}
MLPERF |= {"filters": 40, "low_hz": 20, "high_hz": 4000}


@pytest.mark.parametrize(("clip", "settings", "expected"), CASES, ids=[c[1] for c in CASES])
def test_matches_the_library(clip, settings, expected):
    features = MFCC(**json.loads(settings))(clip)
    # These libraries compute in float32, and the others were recorded in float64.
    narrow = json.loads(settings)["preset"] in ("cmsis-dsp", "kaldi")
    np.testing.assert_allclose(features, expected, rtol=1e-6, atol=5e-4 if narrow else 2e-5)


@pytest.mark.parametrize("top_db", [80.0, 25.0, None])
def test_decibels_relative_to_the_maximum_match_librosa(top_db):
    librosa, x = pytest.importorskip("librosa"), RECORDS[0]["clip"].astype(float)
    power = librosa.feature.melspectrogram(y=x, sr=8000, n_fft=256, hop_length=100, n_mels=20)
    settings = {"fft_size": 256, "frame_step": 100, "filters": 20, "dynamic_range": top_db}
    features = MFCC(preset="librosa_max", sample_rate=8000, **settings)(x)
    expected = librosa.power_to_db(power, ref=np.max, top_db=top_db).T
    np.testing.assert_allclose(features, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("network", "features", "settings"),
    [
        ("arm_ds_cnn", "arm_step320", ARM | {"frame_step": 320}),
        ("arm_gru", "arm_step640", ARM | {"frame_step": 640}),
        ("mlperf_dscnn", "mlperf_dscnn", MLPERF),
    ],
)
def test_published_keyword_spotters_run_from_the_waveform(public, network, features, settings):
    front_end = MFCC(sample_rate=16000, coefficients=10, **settings)
    clips = load_dataset(public("kws/waveforms.npz")).sequences
    expected = np.load(public(f"kws/{features}.npz"))["x"]
    np.testing.assert_allclose([front_end(x) for x in clips], expected, atol=2e-4)
    model = load_model(public(f"kws/{network}.onnx"))
    logits = model.replay(expected[0].reshape(1, *model.input_shape[1:]))
    np.testing.assert_allclose(front_end.before(model).replay(clips[0]), logits, atol=2e-3)


@pytest.mark.parametrize("rate", [22050, 44100])
@pytest.mark.filterwarnings("ignore:The 'warn' function is deprecated")
def test_python_speech_features_cuts_frames_that_are_longer_than_its_fft(rate):
    oracle = pytest.importorskip("python_speech_features")
    x = np.random.default_rng(0).normal(size=3000)
    ours = MFCC(preset="python_speech_features", sample_rate=rate, window="hamming")(x)
    np.testing.assert_allclose(ours, oracle.mfcc(x, rate, winfunc=np.hamming), atol=1e-9)


def test_later_settings_leave_the_digest_of_a_stored_front_end_alone():
    assert "magnitude" not in repr(MFCC(preset="librosa", sample_rate=16000).design)
    assert MFCC(sample_rate=8000, magnitude=True).digest() != MFCC(sample_rate=8000).digest()
    assert "remove_dc" not in MFCC(sample_rate=8000).provenance()["front_end"]
    assert MFCC(preset="kaldi", sample_rate=8000).provenance()["front_end"]["remove_dc"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"preset": "tensorflow"}, "give frame_length and frame_step"),
        ({"preset": "tf.signal", "frame_length": "25ms"}, "frame_length must be a whole number"),
        ({"preset": "librosa", "log": False}, "need log"),
        ({"slopes": "mel"}, "snap_to_bins"),
        ({"clip_length": 0}, "above 0"),
    ],
)
def test_settings_that_do_not_fit_are_named(settings, cause):
    with pytest.raises(InputError, match=cause):
        MFCC(sample_rate=16000, **settings)
